"""Several real models behind one address."""

import json
import os
import signal
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ollama
import openai
import pytest

import vinotap
from tests.support import needs
from tests.support.api import chat_events, picture, user
from tests.support.models import TEXT_MODEL, VISION_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Server, run_vinotap, wait_for
from vinotap.v1.generation_pb2 import AutocompleteRequest

QUESTION = "Name a colour."
GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def both():
    with Server(TEXT_MODEL, VISION_MODEL, "--stall-timeout", 12) as server:
        yield server.ready()


def by_grpcurl(server, model):
    request = {"model": model, "messages": [{"role": "ROLE_USER", "content": [{"text": QUESTION}]}], **GREEDY}
    command = [needs.program("grpcurl"), "-plaintext", "-d", json.dumps({"request": request}), server.target]
    result = subprocess.run([*command, "vinotap.v1.GenerationService/GenerateUnary"], capture_output=True, text=True)
    if result.returncode:
        raise LookupError(result.stderr)
    reply = json.loads(result.stdout)
    return reply["model"], reply["usage"]["prompt_tokens"]


def by_openai(server, model):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    reply = client.chat.completions.create(model=model, messages=[user(QUESTION)], **GREEDY)
    return reply.model, reply.usage.prompt_tokens


def by_ollama(server, model):
    messages, client = [{"role": "user", "content": QUESTION}], ollama.Client(server.url, trust_env=False)
    *_, last = client.chat(model, messages, stream=True, options={"num_predict": 8})
    return last.model, last.prompt_eval_count


def test_mixed_concurrent_requests_each_get_the_model_that_they_named(both):
    # The models' templates differ, so the prompt's length shows which one really answered.
    lengths = {
        name: len(both.client.tokenize([vinotap.user(QUESTION)], model=name)) for name in (TEXT_MODEL, VISION_MODEL)
    }
    assert len(set(lengths.values())) == 2
    cases = [(ask, name) for _ in range(3) for ask in (by_grpcurl, by_openai, by_ollama) for name in lengths]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(lambda case: case[0](both, case[1]), cases))
    assert answers == [(name, lengths[name]) for _, name in cases]
    assert [both.metric("request_seconds_count", model=name) for name in lengths] == [9, 9]
    assert by_openai(both, "")[0] == by_ollama(both, f"{TEXT_MODEL}:latest")[0] == TEXT_MODEL


@pytest.mark.parametrize(
    ("ask", "error", "status"),
    [
        (by_grpcurl, LookupError, "NotFound"),
        (by_openai, openai.NotFoundError, "404"),
        (by_ollama, ollama.ResponseError, "404"),
    ],
)
def test_an_unknown_name_is_not_found_and_lists_the_known_ones_unless_there_is_one(
    both, text_server, ask, error, status
):
    with pytest.raises(error) as caught:
        ask(both, "gpt-4o")
    assert all(word in str(caught.value) for word in (status, "gpt-4o", TEXT_MODEL, VISION_MODEL))
    assert ask(text_server, "gpt-4o")[0] == TEXT_MODEL


def test_every_listing_has_both(both):
    names, get = [TEXT_MODEL, VISION_MODEL], lambda path: both.http.get(path).json()
    assert [one["id"] for one in get("/v1/models")["data"]] == [
        name + end for name in names for end in ("", ":entropy")
    ]
    assert [one["name"] for one in get("/api/ps")["models"]] == names
    assert set(names) <= {one["name"] for one in get("/api/tags")["models"]}
    assert all(name in both.http.get(path).text for name in names for path in ("/health", "/pool/status"))
    assert all(f'vinotap_model_ready{{model="{name}"}} 1' in both.http.get("/metrics").text for name in names)
    sees = ["vision" in both.http.post("/api/show", json={"model": name}).json()["capabilities"] for name in names]
    assert sees == [False, True]
    _, *rows = run_vinotap("ps", "--target", both.target).stdout.splitlines()
    assert [row.split()[:3] for row in rows] == [[name, "ready", "CPU"] for name in names]


def test_a_conversation_changes_model_between_turns(both):
    turn, image = {"session_id": uuid.uuid4().hex}, picture(number_png(582))["image_url"]["url"]
    chat_events(both, "Look.", model=VISION_MODEL, images=[image], **turn)
    second = chat_events(both, "Hello.", model=TEXT_MODEL, **turn)[-1]
    assert (second["turn"], "takes only text" in second["warnings"][0]) == (2, True)
    third = chat_events(both, NUMBER_QUESTION, model=VISION_MODEL, max_new_tokens=24, **turn)[-1]
    assert (third["turn"], "582" in third["full_response"], "warnings" in third) == (3, True, False)


def test_chat_and_autocomplete_take_a_model_and_chat_takes_piped_input(both):
    before = both.metric("prompt_tokens_total", model=VISION_MODEL)
    flags = "--target", both.target, "--model", VISION_MODEL, "--max-tokens", 1
    assert run_vinotap("chat", *flags, "Which?", stdin="One\r\nTwo\r\n").returncode == 0
    sent = len(both.client.tokenize([vinotap.user("One\nTwo\n\nWhich?")], model=VISION_MODEL))
    assert both.metric("prompt_tokens_total", model=VISION_MODEL) == before + sent
    refused = run_vinotap("chat", "--target", both.target, "--model", "absent", "Hi")
    assert (refused.returncode, TEXT_MODEL in refused.stderr) == (1, True)
    [answer] = both.client.autocomplete([AutocompleteRequest(context="Thank you", model=VISION_MODEL)])
    assert both.metric("prompt_tokens_total", model=VISION_MODEL) == before + sent + answer.usage.prompt_tokens


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "has not answered")],
    ids=["killed", "frozen"],
)
def test_a_lost_worker_ends_only_its_own_streams_and_comes_back(both, number, cause):
    def hosted():
        return both.client.hosted_models()[0]

    def stream(model):
        events = both.client.replicas()[0].generate("Once", model=model, ignore_eos=True)
        next(event for event in events if event.text)
        return closing(events)

    pid = hosted().pid
    with stream(TEXT_MODEL) as lost, stream(VISION_MODEL) as spared:
        os.kill(pid, number)
        assert (
            both.client.generate_unary("Hi", model=VISION_MODEL, max_tokens=4, ignore_eos=True).usage.completion_tokens
            == 4
        )
        with pytest.raises(vinotap.VinotapError, match=f"{TEXT_MODEL} has failed.*{cause}") as caught:
            list(lost)
        assert (caught.value.reason, both.health()) == ("MODEL_FAILED", "ok")
        written = both.metric("generated_tokens_total", model=VISION_MODEL)
        assert any(event.completion_tokens > 20 for event in spared)
        wait_for(lambda: both.metric("generated_tokens_total", model=VISION_MODEL) > written)
    wait_for(lambda: hosted().pid not in (0, pid), 180)
    assert f"{TEXT_MODEL} has failed" in both.log
    both.assert_serving()


def test_a_gateway_in_front_of_two_servers_never_asks_the_wrong_one(text_server, vision_server):
    with Server("--target", f"{text_server.target},{vision_server.target}", command="gateway") as gateway:
        gateway.ready()
        names = [TEXT_MODEL, VISION_MODEL] * 4
        assert [by_openai(gateway, name)[0] for name in names] == names
        assert {by_openai(gateway, "")[0] for _ in range(4)} == {TEXT_MODEL}
        with pytest.raises(openai.NotFoundError, match=VISION_MODEL):
            by_openai(gateway, "gpt-4o")
