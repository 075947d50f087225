"""Deadlines, latency targets, power modes and ranks. How well deadlines hold under load is a benchmark."""

import pytest

from tests.support.api import RefusalError, chunks_of, post_hello
from tests.support.models import PROSE
from tests.support.servers import Server, run_vinotap, wait_for


def facts(server, headers=None, **body):
    return post_hello(server, headers, **body).json()["vinotap"]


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
                post_hello(ranked, model=f"a:{name}", max_tokens=16).json()["choices"][0]["message"]["content"]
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
            post_hello(ranked, **asked)


@pytest.mark.slow
def test_a_model_writes_its_own_calibration_and_too_little_is_refused(tiny_export, tmp_path):
    flags = ("prepare", tiny_export, "--ranks", 4, "--cache-dir", tmp_path, "--max-context", 64)
    (tmp_path / "text").write_text("Too short.")
    assert "give at least 320" in run_vinotap(*flags, "--calibration", tmp_path / "text").stderr
    assert "Calibrating on 6784 tokens" in run_vinotap(*flags).stderr


def test_a_deadline_ends_the_reply_cleanly(text_server):
    options = {
        "max_tokens": 8000,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_token_latency": True},
    }
    *pieces, last = chunks_of(post_hello(text_server, {"x-deadline-ms": "2500"}, **options))
    assert (last["choices"][0]["finish_reason"], last["vinotap"]["cut_short"]) == ("length", True)
    assert all(piece["vinotap"]["token_latency_ms"] >= 0 for piece in pieces[1:])
    text_server.assert_serving()
