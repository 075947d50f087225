"""Models load and unload: on demand, when idle, by hand and to make room."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ollama
import psutil
import pytest

import vinotap
from tests.support.servers import Server, is_gone, wait_for
from vinotap.names import state_name


@pytest.fixture
def serve(tiny_export, tmp_path):
    """Each keyword is a model's name, with its settings."""

    def serve(*flags, **models):
        tables = [{"name": name, "source": str(tiny_export), **own} for name, own in models.items()]
        lines = [["[[models]]", *(f"{key} = {json.dumps(value)}" for key, value in one.items())] for one in tables]
        (tmp_path / "v.toml").write_text("\n".join(line for table in lines for line in table))
        return Server("--config", tmp_path / "v.toml", *flags)

    return serve


def states(client):
    return " ".join(map(state_name, client.hosted_models()))


def ask(client, model, **options):
    return client.generate_unary("Hi", model=model, **{"max_tokens": 2, "ignore_eos": True, **options})


def endless(client, model):
    events = client.generate("Hi", model=model, ignore_eos=True, n=16, max_tokens=4000)
    next(event for event in events if event.text)
    return closing(events)


def test_own_settings_aliases_loading_on_demand_and_unloading_when_idle(serve):
    with serve(
        a={"max_tokens": 3}, b={"aliases": ["bee"], "preload": False, "idle_unload": 1, "max_tokens": 5}
    ) as server:
        client = server.ready().client
        assert (states(client), server.http.get("/v1/models/bee").json()["id"]) == ("ready absent", "b")
        with pytest.raises(vinotap.VinotapError, match="deadline_ms"):
            ask(client, "b", budget={"deadline_ms": float("nan")})
        assert states(client) == "ready absent"
        replies = [ask(client, name, max_tokens=None) for name in ("a", "bee", "b:entropy")]
        assert [(one.model, one.usage.completion_tokens) for one in replies] == [("a", 3), ("b", 5), ("b:entropy", 5)]
        with endless(client, "b"):
            worker = psutil.Process(client.hosted_models()[1].pid)
            assert not psutil.wait_procs([worker], timeout=2)[0]
        wait_for(lambda: states(client) == "ready absent")
        assert is_gone(worker)
        client.unload_model("a")
        assert (server.health(), client.is_serving(), server.http.get("/api/ps").json()) == ("ok", True, {"models": []})
        assert ask(client, "").model == "a"


def test_only_an_operator_loads_unloads_and_sets_keep_alive(serve):
    with serve("--api-key", "ann:user-key,ops:ops-key operator", a={}, b={}) as server:
        server.ready()
        user, operator = (vinotap.Client(server.target, api_key=key) for key in ("user-key", "ops-key"))
        as_user, as_operator = (
            ollama.Client(server.url, headers={"authorization": f"Bearer {key}"}, trust_env=False)
            for key in ("user-key", "ops-key")
        )
        for call in (user.load_model, user.unload_model):
            with pytest.raises(vinotap.VinotapError, match="operator") as caught:
                call("b")
            assert caught.value.code.name == "PERMISSION_DENIED"
        as_user.generate("b", keep_alive=0)
        as_user.generate("b", "Hi", options={"num_predict": 1}, keep_alive=0)
        assert (states(user), user.hosted_models()[1].HasField("expires_at")) == ("ready ready", False)
        as_operator.generate("b", "Hi", options={"num_predict": 1}, keep_alive=0)
        wait_for(lambda: states(user) == "ready absent")
        assert as_operator.generate("b", keep_alive="1h").done_reason == "load"
        assert [one.expires_at.year < 9999 for one in as_user.ps().models] == [False, True]
        assert as_operator.generate("b", keep_alive=0).done_reason == "unload"
        assert states(user) == "ready absent"
        operator.load_model("b")
        assert (states(user), user.hosted_models()[1].HasField("expires_at")) == ("ready ready", False)


def test_a_gateways_keys_decide_for_a_service_that_has_none(serve):
    with (
        serve(a={}, b={}) as server,
        Server(
            "--target", server.ready().target, "--api-key", "user-key,ops-key operator", command="gateway"
        ) as gateway,
    ):
        for key, after in ("user-key", "ready ready"), ("ops-key", "ready absent"):
            body, headers = {"model": "b", "keep_alive": 0}, {"authorization": f"Bearer {key}"}
            assert gateway.ready().http.post("/api/generate", json=body, headers=headers).status_code == 200
            assert states(server.client) == after


def test_with_one_model_keep_alive_is_passed_over(text_server):
    client = ollama.Client(text_server.url, trust_env=False)
    client.generate("any", "Hi", options={"num_predict": 1}, keep_alive=0)
    assert client.generate("any", keep_alive=0).done_reason == "load"
    assert (states(text_server.client), text_server.metric("model_loads_total")) == ("ready", 1)


def test_room_is_made_by_the_least_recently_used_and_never_by_one_in_use(serve):
    # Each counts for its KV cache and under 500 MiB more, so two fit and three do not.
    with (
        serve("--max-requests", 8, "--kv-cache-mb", 1000, "--max-loaded-mb", 3000, a={}, b={}, c={}) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        client = server.ready().client
        assert states(client) == "ready ready absent"
        ask(client, "a")
        ask(client, "c")
        assert states(client) == "ready absent ready"
        with endless(client, "a") as oldest:
            ask(client, "c")
            ask(client, "b")
            assert states(client) == "ready ready absent"
            with endless(client, "b"):
                [waiting, *_] = [pool.submit(ask, client, "c") for _ in range(6)]
                wait_for(lambda: server.load().running + server.load().waiting == 8)
                wait_for(lambda: "to be idle" in client.hosted_models()[2].detail)
                assert (ask(client, "a").model, states(client)) == ("a", "ready ready loading")
                written = server.metric("generated_tokens_total", model="a")
                assert any(event.completion_tokens > written + 16 for event in oldest)
                assert not waiting.done()
            assert (waiting.result().model, states(client)) == ("c", "ready absent ready")


def test_a_model_that_cannot_load_is_named_and_tried_again_while_the_others_serve(serve, tiny_export, tmp_path):
    with serve(a={}, broken={"source": str(tmp_path / "later")}) as server:
        client = server.ready().client.replicas()[0]
        assert ask(client, "a").model == "a"
        wait_for(lambda: server.metric("model_failures_total", model="broken") >= 3)
        assert all(f"broken has failed, and is tried again in {delay} s" in server.log for delay in (0.5, 1))
        assert server.http.get("/health").json()["detail"] == "broken has failed."
        wait_for(lambda: "is not a folder" in client.hosted_models()[1].detail)
        response = server.http.post("/v1/completions", json={"model": "broken", "prompt": "Hi"})
        assert (response.status_code, "broken" in response.text) == (503, True)
        shutil.copytree(tiny_export, tmp_path / "copy").rename(tmp_path / "later")
        wait_for(lambda: states(client) == "ready ready", 180)
        assert (ask(client, "broken").model, client.status().detail) == ("broken", "")
        assert all(json.loads(line) for line in server.log.splitlines())


@pytest.mark.slow
def test_fifty_rounds_of_load_and_unload_under_traffic_fail_no_request_and_leak_nothing(serve):
    def talk(model):
        answered = 0
        while not over.wait(0.05):
            answered += client.generate_unary([vinotap.user("Hi")], model=model, max_tokens=4).model == model
        return answered

    def held():
        client.unload_model("a")
        client.unload_model("b")
        wait_for(lambda: not service.children())
        return service.num_fds()

    over = threading.Event()
    with serve(a={}, b={}) as server, ThreadPoolExecutor(3) as pool:
        client = server.ready().client.replicas()[0]  # which retries nothing
        service = psutil.Process(client.status().pid)
        before, talks = held(), [pool.submit(talk, model) for model in "abb"]
        try:
            for _ in range(50):
                client.load_model("b")
                client.unload_model("b")
        finally:
            over.set()
        assert all(one.result() >= 40 for one in talks)
        assert server.metric("model_loads_total", model="b") > 50
        wait_for(lambda: held() <= before)
        assert (server.metric("model_failures_total"), "Traceback" in server.log) == (0, False)
