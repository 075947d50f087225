"""Deadlines, latency targets, power modes and ranks. How well deadlines hold under load is a benchmark."""

import time

import pytest

import vinotap
from tests.support.api import RefusalError, checked, chunks_of, picture, user
from tests.support.models import PROSE
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Server, run_vinotap, wait_for

HELLO = {"messages": [user("Hello")], "max_tokens": 4, "temperature": 0}


def post(server, headers=None, **body):
    return checked(server.http.post("/v1/chat/completions", json=HELLO | body, headers=headers))


def facts(server, headers=None, **body):
    return post(server, headers, **body).json()["vinotap"]


@pytest.fixture(scope="module")
def ranked(tiny_export, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "text").write_text(PROSE[:8000], "utf-16")
    flags = (tiny_export, "--ranks", "12,8", "--cache-dir", folder)
    assert "Rank  8" in run_vinotap("prepare", *flags, "--calibration", folder / "text").stderr
    with Server(*flags) as server:
        yield server.ready()
        assert "Building" not in server.log


@pytest.mark.parametrize(
    ("headers", "body", "rank"),
    [
        ({"x-power-mode": "max-perf"}, {}, 16),
        ({}, {"active_rank_override": 11}, 12),
        ({}, {"active_rank_override": 14}, 16),
        ({"x-power-mode": "eco-battery"}, {"active_rank_override": 16}, 16),
        ({"x-max-rank": "11"}, {"active_rank_override": 16}, 8),
        ({"x-max-rank": "15", "x-power-mode": "max-perf"}, {}, 12),
        ({}, {"model": "any:rank8"}, 8),
    ],
)
def test_the_rank_that_is_asked_for(ranked, headers, body, rank):
    assert facts(ranked, headers, **body)["rank"] == rank


def test_ranks_are_listed_measured_and_differ(ranked):
    names = [model["id"].partition(":")[2] for model in ranked.http.get("/v1/models").json()["data"]]
    assert names == ["", "entropy", "rank16", "rank12", "rank8"]
    assert (
        len(
            {
                post(ranked, model=f"a:{name}", max_tokens=16).json()["choices"][0]["message"]["content"]
                for name in names[2:]
            }
        )
        == 3
    )
    telemetry = wait_for(
        lambda: (seen := ranked.http.get("/health/telemetry").json())["sensors"]["memory_percent"] and seen
    )
    assert [one["rank"] for one in telemetry["ranks"]] == [16, 12, 8]
    assert all(min(one.values()) > 0 for one in telemetry["ranks"])
    assert telemetry["ranks"][0]["top_token_agreement"] == 1 > telemetry["ranks"][2]["top_token_agreement"]
    for asked in ({"headers": {"x-max-rank": "7"}}, {"model": "a:rank7"}):
        with pytest.raises(RefusalError, match="16, 12, 8"):
            post(ranked, **asked)


@pytest.mark.slow
def test_a_model_writes_its_own_calibration_and_too_little_is_refused(tiny_export, tmp_path):
    flags = ("prepare", tiny_export, "--ranks", 4, "--cache-dir", tmp_path, "--max-context", 64)
    (tmp_path / "text").write_text("Too short.")
    assert "give at least 320" in run_vinotap(*flags, "--calibration", tmp_path / "text").stderr
    assert "Calibrating on 6784 tokens" in run_vinotap(*flags).stderr


@pytest.mark.parametrize(
    ("header", "value"),
    [
        *(("x-deadline-ms", value) for value in ("soon", "0", "-5", "nan", "inf", "")),
        ("x-sla-latency-ms", "0"),
        ("x-power-mode", "turbo"),
        *(("x-max-rank", value) for value in ("0", "17", "8.5", "9" * 30)),
    ],
)
def test_a_bad_value_is_a_400_that_names_its_header(text_server, header, value):
    with pytest.raises(RefusalError) as caught:
        post(text_server, {header: value})
    assert (caught.value.status, caught.value.param) == (400, header)


def test_a_deadline_ends_the_reply_cleanly(text_server):
    options = {
        "max_tokens": 8000,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_token_latency": True},
    }
    *pieces, last = chunks_of(post(text_server, {"x-deadline-ms": "2500"}, **options))
    assert (last["choices"][0]["finish_reason"], last["vinotap"]["cut_short"]) == ("length", True)
    assert all(piece["vinotap"]["token_latency_ms"] >= 0 for piece in pieces[1:])
    text_server.assert_serving()


def test_the_reply_tells_whether_the_budget_held(text_server):
    budgets = [{}, {"x-deadline-ms": "600000", "x-sla-latency-ms": "60000"}, {"x-sla-latency-ms": "0.001"}]
    assert [facts(text_server, headers)["budget_held"] for headers in budgets] == [None, True, False]


def test_a_deadline_that_no_idle_service_could_meet(text_server):
    with pytest.raises(vinotap.VinotapError, match=r"needs about \d+ ms") as caught:
        text_server.client.generate_unary(f"{time.time()} {PROSE[:30_000]}", budget={"deadline_ms": 200})
    assert caught.value.reason == "DEADLINE_UNREACHABLE"


def test_only_automatic_detail_is_given_up(vision_server):
    def ask(detail, mode):
        reply = post(
            vision_server,
            {"x-power-mode": mode},
            messages=[user(picture(number_png(7, (1600, 512)), detail), NUMBER_QUESTION)],
        ).json()
        return reply["vinotap"]["given_up"], reply["usage"]["prompt_tokens"] > 128

    assert [ask("auto", "eco-battery"), ask("auto", "max-perf")] == [(["picture_tiles"], False), ([], True)]
    with pytest.raises(RefusalError, match="idle"):
        post(vision_server, {"x-deadline-ms": "300"}, messages=[user(picture(number_png(8), "high"))])
