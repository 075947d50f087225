"""Deadlines, latency targets and power modes on real models."""

import time

import pytest

import vinotap
from tests.support.api import RefusalError, picture, post_hello, user
from tests.support.models import PROSE
from tests.support.pictures import NUMBER_QUESTION, number_png


def facts(service, headers=None, **body):
    return post_hello(service, headers, **body).json()["vinotap"]


@pytest.mark.parametrize(
    ("header", "value"),
    [
        *(("x-deadline-ms", value) for value in ("soon", "0", "-5", "nan", "inf", "")),
        ("x-sla-latency-ms", "0"),
        ("x-power-mode", "turbo"),
        *(("x-max-rank", value) for value in ("0", "17", "8.5", "9" * 30)),
    ],
)
def test_a_bad_value_is_a_400_that_names_its_header(text_service, header, value):
    with pytest.raises(RefusalError) as caught:
        post_hello(text_service, {header: value})
    assert (caught.value.status, caught.value.param) == (400, header)


def test_the_reply_tells_whether_the_budget_held(text_service):
    budgets = [{}, {"x-deadline-ms": "600000", "x-sla-latency-ms": "60000"}, {"x-sla-latency-ms": "0.001"}]
    assert [facts(text_service, headers)["budget_held"] for headers in budgets] == [None, True, False]


def test_a_deadline_that_no_idle_service_could_meet(text_service):
    with pytest.raises(vinotap.VinotapError, match=r"needs about \d+ ms") as caught:
        text_service.client.generate_unary(f"{time.time()} {PROSE[:30_000]}", budget={"deadline_ms": 200})
    assert caught.value.reason == "DEADLINE_UNREACHABLE"


def test_only_automatic_detail_is_given_up(vision_service):
    def ask(detail, mode):
        reply = post_hello(
            vision_service,
            {"x-power-mode": mode},
            messages=[user(picture(number_png(7, (1600, 512)), detail), NUMBER_QUESTION)],
        ).json()
        return reply["vinotap"]["given_up"], reply["usage"]["prompt_tokens"] > 128

    assert [ask("auto", "eco-battery"), ask("auto", "max-perf")] == [(["picture_tiles"], False), ([], True)]
    with pytest.raises(RefusalError, match="idle"):
        post_hello(vision_service, {"x-deadline-ms": "300"}, messages=[user(picture(number_png(8), "high"))])
