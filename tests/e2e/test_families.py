"""Each family in a real worker process, and `vinotap check`."""

import re

import pytest

from tests.support.api import HttpApi, picture, user
from tests.support.pictures import number_png
from tests.support.servers import Server, is_gone, run_vinotap, wait_for


@pytest.fixture(scope="module", params=["qwen3", "gemma4", "lfm2", pytest.param("llava", marks=pytest.mark.slow)])
def family(request, tiny):
    with Server(tiny(request.param).export) as server:
        server.family = request.param
        yield server.ready()
        processes = server.processes()
    wait_for(lambda: all(map(is_gone, processes)))


def test_it_answers_and_the_probes_tell_what_it_can_do(family):
    sees, thinks = family.family in ("gemma4", "llava"), family.family in ("qwen3", "gemma4")
    question = [user(*[picture(number_png(1))] * sees, "Hi")]
    whole, streamed = (HttpApi(family).ask(question, stream, ignore_eos=True) for stream in (False, True))
    assert whole.text == streamed.text != ""
    assert (whole.completion_tokens, whole.thoughts[0]) == (16, "")
    capabilities = family.http.post("/api/show").json()["capabilities"]
    assert ("vision" in capabilities, "thinking" in capabilities) == (sees, thinks)
    assert family.http.get("/props").json()["modalities"]["vision"] == sees
    assert family.client.models()[0].engine == ("optimum" if family.family == "llava" else "paged")


def test_leaving_stops_the_work(family):
    events = family.client.generate("Hi", ignore_eos=True, n=16)
    next(event for event in events if event.text)
    events.close()
    family.assert_serving()


def test_check_reports_what_passed_and_what_did_not(tiny):
    result = run_vinotap("check", tiny("gemma4").export)
    verdicts = dict(re.findall(r"^(text|picture|thinking|tool call|schema) +(\w+)", result.stdout, re.MULTILINE))
    assert verdicts == {**dict.fromkeys(["text", "picture", "thinking", "tool call"], "FAILED"), "schema": "passed"}
    assert result.returncode == 1


@pytest.mark.slow
def test_check_on_the_default_model(vision_server):
    output = run_vinotap("check").stdout
    print(output)
    assert re.findall(r"^(text|picture|thinking|schema) +(\w+)", output, re.MULTILINE) == [
        ("text", "passed"),
        ("picture", "passed"),
        ("thinking", "skipped"),
        ("schema", "passed"),
    ]
    assert re.search(r"\d tokens/s writing\nmemory +\d+ MiB", output)
