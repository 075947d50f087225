import random

import pytest

from tests.support.tokenizers import byte_level, sentencepiece
from vinotap_service.chat.reply.choice import ChoiceWriter, Style
from vinotap_service.chat.reply.events import ChoiceEnd, Text
from vinotap_service.chat.reply.stops import StopFilter
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.logprobs import Score

SAMPLE = "ab  🐢 ᚠ naïve\n日本語 abc \x00"


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def backend(request):
    return request.param()


@pytest.fixture(scope="module")
def vocabulary(backend):
    return Vocabulary(backend, backend.get_vocab_size() + 3)


def write(vocabulary, tokens, stops=()):
    writer, events = (
        ChoiceWriter(0, vocabulary, Style(stops=tuple(stops), drop_first_space=vocabulary.spaces_first_word)),
        [],
    )
    for token in tokens:
        events += [] if writer.ended else writer.push(token, Score(-1, []))
    events += [] if writer.ended else writer.finish("length")
    assert isinstance(events[-1], ChoiceEnd)
    assert all(isinstance(event, Text) for event in events[:-1])
    logprobs = [logprob for event in events[:-1] for logprob in event.logprobs]
    return "".join(event.text for event in events[:-1]), logprobs, events[-1].reason


def test_stop_strings_cut_before_the_earliest_match_however_the_text_is_split():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=rng.randint(0, 12)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        found, shown = StopFilter(stops), ""
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            shown += "" if found.matched else found.push(text[start:end])
        shown += "" if found.matched else found.push("", last=True)
        earliest = min((text.index(stop) for stop in stops if stop in text), default=None)
        assert (shown, bool(found.matched)) == (text[:earliest], earliest is not None)


def test_a_reply_cut_at_any_token_has_only_whole_characters(backend, vocabulary):
    tokens = backend.encode(SAMPLE, add_special_tokens=False).ids
    for count in range(len(tokens) + 1):
        text, logprobs, _ = write(vocabulary, tokens[:count])
        assert SAMPLE.startswith(text)
        assert [logprob.token.id for logprob in logprobs] == tokens[:count]
    assert text == SAMPLE == vocabulary.decode(tokens)
    assert b"".join(logprob.token.data for logprob in logprobs) == SAMPLE.encode()


def test_the_tokens_of_a_stop_string_have_no_logprobs(backend, vocabulary):
    text, logprobs, reason = write(vocabulary, backend.encode(SAMPLE, add_special_tokens=False).ids, ["\n日本"])
    assert (text, reason) == ("ab  🐢 ᚠ naïve", "stop")
    assert b"".join(logprob.token.data for logprob in logprobs) == text.encode()


def test_control_and_padding_tokens_add_no_text(vocabulary):
    assert write(vocabulary, [1, len(vocabulary) - 1])[0] == ""


def test_an_echo_has_offsets_into_the_text_that_was_sent(backend, vocabulary):
    tokens = backend.encode("ab abc").ids
    [echo] = ChoiceWriter(0, vocabulary, Style()).prompt_scores(tokens, "ab abc", [Score(-1, [])] * (len(tokens) - 1))
    assert b"".join(logprob.token.data for logprob in echo.logprobs) == b"ab abc"
    assert all("ab abc".startswith(one.token.data.decode(), one.text_offset) for one in echo.logprobs)


def test_added_tokens_are_decoded_as_the_tokenizer_decodes_them():
    backend = sentencepiece()
    backend.add_tokens(["▁▁"])
    tokens = [backend.token_to_id(piece) for piece in ("a", "▁▁", "b")]
    assert Vocabulary(backend, backend.get_vocab_size()).decode(tokens) == backend.decode(tokens) == "a  b"


def test_a_very_long_stop_string_is_found_by_its_beginning():
    found = StopFilter([stop := "ab" * 50_000])
    assert (found.push("Hi " + stop[:4095]), found.matched) == ("Hi ", "")
    assert (found.push("b"), found.matched) == ("", stop)
