"""Whisper's decoding rules, fallback and seams, with no weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from vinotap_service.engine.job import Failed, Output
from vinotap_service.engine.transcription import Heard, TranscriptionEngine, WindowJob
from vinotap_service.engine.transcription_rules import SpeechTokens, allowed_logprobs
from vinotap_service.media.audio import RATE
from vinotap_service.tasks.transcribe.seams import Seam, Span, clear_pause, find_seam, moved_to_pause, trimmed

END, START, NO_SPEECH, TIME, SIZE = 100, 101, 107, 109, 109 + 1501
TOKENS = SpeechTokens(END, START, 106, 105, 104, NO_SPEECH, TIME, {"en": 102, "de": 103}, suppressed=[7])


def test_the_rules_are_those_of_transformers():
    config = SimpleNamespace(no_timestamps_token_id=TIME - 1, eos_token_id=END, max_initial_timestamp_index=50)
    theirs, random, kinds = WhisperTimeStampLogitsProcessor(config, 0), np.random.default_rng(0), set()
    for _ in range(40):
        written = []
        while len(written) < 12 and END not in written:
            logits = random.normal(0, 3, SIZE).astype(np.float32) + 5 * (np.arange(SIZE) <= END).astype(np.float32)
            ours = allowed_logprobs(logits, written, TOKENS)
            logits[[7, *range(END + 1, TIME)]] = -np.inf
            expected = theirs(torch.tensor([written], dtype=int), torch.tensor(logits[None]))[0].log_softmax(0)
            np.testing.assert_allclose(ours, expected, atol=1e-4)
            kinds.add(tuple(token >= TIME for token in written[-2:]))
            written.append(int(ours.argmax()))
    assert len(kinds) == 6


class Scripted:
    """Each attempt at a window follows the next script. A low `certainty` makes the scripts unlikely."""

    context_length = 448

    def __init__(self, *scripts, certainty=50, opening=103):
        self.scripts, self.certainty, self.opening, self.prefixes = list(scripts), certainty, opening, []

    def listen(self, samples):
        yield

    def feed(self, tokens, position):
        self.fed = [*(self.fed[:position] if position else []), *tokens]
        assert len(self.fed) == position + len(tokens) <= self.context_length
        if self.fed[-1] in (104, 105):
            self.prefixes.append(self.fed)
            self.script = iter(self.scripts.pop(0))
        logits = np.where(np.arange(SIZE) < TIME, 0, -9).astype(np.float32)
        if {104, 105} & set(self.fed):
            logits[next(self.script, END)] = self.certainty
        else:
            logits[self.opening] = 50
        return logits


def window(prompt=(), language="", translate=False, temperature=0, tenant=""):
    return WindowJob(np.zeros(1, np.int16), language, list(prompt), translate, temperature, tenant=tenant)


def results(runner, *jobs):
    engine, found = TranscriptionEngine(runner, TOKENS, [b" %d" % (token**3) for token in range(END)]), []
    for job in jobs:
        engine.submit(job)
    while not engine.idle:
        found += [update for _, update in engine.step() if isinstance(update, Output | Failed)]
    return [getattr(update, "value", update) for update in found]


GOOD, LOOP = [TIME, 1, 2, 3, TIME + 90], [TIME, *[9] * 500]


def test_the_prefix_has_the_prompt_the_detected_language_and_the_task():
    runner = Scripted(GOOD, GOOD)
    detected, given = results(runner, window(range(10, 80), translate=True), window(language="en"))
    assert runner.prefixes == [[106, *range(10, 80), START, 103, 104], [START, 102, 105]]
    assert (detected.language, given.language, given.tokens, given.is_complete) == ("de", "en", GOOD, True)


def test_a_loop_is_tried_again_at_higher_temperatures_unless_one_was_asked_for():
    [heard] = results(Scripted(LOOP, LOOP, GOOD), window())
    assert (heard.tokens, heard.temperature) == (GOOD, 0.4)
    [heard] = results(Scripted(LOOP), window(temperature=0.1))
    assert (heard.is_repetitive, heard.is_complete, heard.temperature) == (True, False, 0.1)
    assert len(heard.tokens) < 100


@pytest.mark.parametrize(("opening", "attempts"), [(103, 6), (NO_SPEECH, 1)])
def test_unlikely_text_is_tried_again_only_if_there_is_speech(opening, attempts):
    runner = Scripted(*[[TIME, *range(10, 30)]] * 6, certainty=2, opening=opening)
    [heard] = results(runner, window())
    assert (len(runner.prefixes), heard.is_unlikely, heard.temperature) == (attempts, True, 0)


def test_a_window_that_fails_leaves_the_next_alone():
    failed, heard = results(Scripted([SIZE], GOOD), window(), window())
    assert isinstance(failed.cause, IndexError)
    assert heard.tokens == GOOD


@pytest.mark.parametrize(
    ("written", "is_complete", "ends_in_pause", "expected"),
    [
        # A float is a timestamp. Expected are the text that is kept, and the second at which to resume.
        ([0.0, 1, 9.0, 9.0, 2, 27.0, 27.0], True, False, ([1, 2], 27)),
        ([0.0, 1, 9.0, 9.0, 2, 29.9], True, False, ([1], 9)),  # the window's end may have cut a word
        ([0.0, 1, 9.0, 9.0, 2, 29.9], True, True, ([1, 2], 29.9)),
        ([0.0, 1, 9.0], True, False, ([1], 9)),  # a word may begin just before the window's end
        ([0.0, 1, 9.0, 9.0, 2], False, False, ([1], 9)),
        ([0.0, 1, 9.0, 9.0, 2], False, True, ([1], 9)),
        ([0.0, 1, 9.0, 9.0, 2], True, True, ([1, 2], 30)),
        ([0.0, 1, 30.0], True, False, None),
        ([0.0, 1], True, False, None),
        ([0.0, 1], False, True, ([1], 30)),
        ([0.0, 1, 0.02, 0.02], True, True, ([1], 30)),
    ],
)
def test_seams(written, is_complete, ends_in_pause, expected):
    tokens = [TIME + round(50 * one) if isinstance(one, float) else one for one in written]
    seam = find_seam(Heard(tokens, is_complete, "en", 0, 0, 1, 0), TIME, 30 * RATE, ends_in_pause)
    assert (seam and ([token for span in seam.kept for token in span.tokens], seam.resume / RATE)) == expected


@pytest.mark.parametrize(("said", "resumed"), [(20.25, 20.05), (19.95, 20.05), (30, 30)])
def test_a_window_resumes_in_the_pause_next_to_the_models_time(said, resumed):
    samples = noise_with_pauses((20, 20.1))
    seam = moved_to_pause(Seam([Span(0, end := round(said * RATE), [1])], end), samples)
    assert seam.kept[0].end == seam.resume == round(resumed * RATE)


def noise_with_pauses(*pauses):
    samples = np.random.default_rng(0).integers(-3000, 3000, 30 * RATE, np.int16)
    for start, end in pauses:
        samples[round(start * RATE) : round(end * RATE)] //= 100
    return samples


@pytest.mark.parametrize(
    ("pauses", "cut"), [([(21, 22), (25, 25.4), (28, 28.1)], 25.2), ([(10, 12)], None), ([(26, 30)], 28), ([], None)]
)
def test_a_window_is_cut_in_its_last_clear_pause(pauses, cut):
    assert clear_pause(noise_with_pauses(*pauses)) == (cut and round(cut * RATE))


@pytest.mark.parametrize(("said", "kept"), [((0, 12), (4.8, 8.2)), ((6, 14), (6, 14)), ((9, 11), (9, 11))])
def test_a_segments_times_leave_out_the_pauses_at_its_ends(said, kept):
    [span] = trimmed([Span(said[0] * RATE, said[1] * RATE, [1])], noise_with_pauses((0, 5), (8, 12)))
    assert (span.start / RATE, span.end / RATE) == kept


def test_tenants_take_turns_by_the_window():
    jobs = [window(language=code, tenant=code) for code in ("en", "en", "en", "de", "de")]
    assert [heard.language for heard in results(Scripted(*[GOOD] * 5), *jobs)] == ["en", "de", "en", "de", "en"]
