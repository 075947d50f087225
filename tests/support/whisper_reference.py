"""transformers' Whisper in float32, which transcripts are compared with."""

import functools

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from tests.support.speech import RATE, SPEECH_MODEL


@functools.lru_cache(1)
def _load(name):
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    return WhisperProcessor.from_pretrained(name), model


def reference_transcript(samples, name=SPEECH_MODEL, threads=1):
    """By the sequential long-form algorithm: greedy, with the fallback of the Whisper paper.

    On a busy machine, torch's threads spend ten times longer waiting for each other than one thread takes alone.
    """
    (processor, model), before = _load(name), torch.get_num_threads()
    padding = "longest" if len(samples) > 30 * RATE else "max_length"
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    try:
        whole = {"truncation": False, "padding": padding, "return_attention_mask": True}
        tokens = model.generate(
            **processor(samples, sampling_rate=RATE, return_tensors="pt", **whole),
            language="en",
            return_timestamps=True,
            temperature=(0, 0.2, 0.4, 0.6, 0.8, 1.0),
            logprob_threshold=-1.0,
            compression_ratio_threshold=1.35,  # its ratio is that of token ids, for which its manual gives this value
            no_speech_threshold=0.6,
        )
    finally:
        torch.set_num_threads(before)
    return processor.decode(tokens[0], skip_special_tokens=True)
