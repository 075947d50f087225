"""What autocomplete suggests."""

import re
from contextlib import ExitStack, closing

import pytest

from tests.support.models import PROSE
from vinotap.v1.generation_pb2 import AutocompleteRequest


def complete(service, context, **fields):
    [response] = service.client.autocomplete([AutocompleteRequest(context=context, **fields)])
    return response


@pytest.mark.parametrize(
    ("context", "start"),
    [
        ("The capital of France is Par", "is"),
        ("The capital of France is", " "),
        ("Monday, Tuesday, Wednesday, ", "Thursday"),
        ("Monday, Tuesday, Wednesday, Thurs", "day"),
        ("Thank you very mu", "ch"),
        ("Unfortunatel", "y"),
    ],
)
def test_a_suggestion_can_be_appended_as_it_is(text_service, context, start):
    assert complete(text_service, context).suggestion.startswith(start)


@pytest.mark.parametrize(
    "context", [*(PROSE[:end] for end in (90, 205, 333)), "a\n", "x <|im_end|>", "\U0001f422", "f(/[", "\t\0"]
)
def test_it_ends_with_its_line_or_sentence_and_repeats_nothing(text_service, context):
    response = complete(text_service, context, max_tokens=500)
    assert response.WhichOneof("result") == "suggestion"
    assert not re.search(r"\n|[.!?] |\ufffd", response.suggestion)
    assert len(text_service.client.tokenize(response.suggestion)) <= 31  # one more for a word that it finishes


def test_max_tokens_counts_only_what_is_suggested(text_service):
    assert complete(text_service, "Monday, Tuesday, Wednesday, Thurs", max_tokens=2).suggestion == "day,"


@pytest.mark.slow
def test_a_long_document_keeps_its_cached_prefix_while_typing(text_service):
    usages = [complete(text_service, PROSE[:end], max_tokens=1).usage for end in range(13_000, 13_200, 10)]
    assert all(512 <= usage.prompt_tokens <= 1024 for usage in usages)
    assert sum(usage.prompt_tokens - usage.cached_tokens > 40 for usage in usages[1:]) <= 1


def test_it_is_served_though_the_queue_and_the_cache_are_full(cramped_service):
    with ExitStack() as calls:
        for letter in "abcd":
            next(calls.enter_context(closing(cramped_service.client.generate(f" {letter}" * 300, ignore_eos=True))))
        assert complete(cramped_service, "Thank you very mu", max_tokens=1).suggestion == "ch"
    cramped_service.assert_serving()
