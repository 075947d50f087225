"""Requests that share a KV cache which is too small for all of them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.api import HttpApi

ENDLESS = {"ignore_eos": True, "temperature": 0}


def test_a_full_cache_recomputes_and_corrupts_nothing(cramped_service):
    def ask(prompt):
        return HttpApi(cramped_service).ask(prompt, max_tokens=40, ignore_eos=True).text

    # Each fits 5 blocks at first and then needs 6 or 7, of 22.
    prompts = [
        f"{word}: " + " ".join(map(str, range(100 * index + 100, 100 * index + 139)))
        for index, word in enumerate("abcd")
    ]
    before = cramped_service.metric("preemptions_total")
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, prompts))
    assert cramped_service.metric("preemptions_total") > before
    assert together == [ask(prompt) for prompt in prompts]


def test_a_request_without_max_tokens_keeps_nobody_out(cramped_service):
    with closing(cramped_service.client.generate("Once", **ENDLESS)) as endless:
        next(event for event in endless if event.text)
        assert HttpApi(cramped_service).ask(" a" * 300, max_tokens=2).finish == "length"
        assert cramped_service.load().running == 1
    cramped_service.assert_serving()
