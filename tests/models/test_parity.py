"""transformers in float32 is the reference for what a model should compute."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.support import models
from tests.support.models import GPT2_MODEL, PROSE, TEXT_MODEL, VISION_MODEL, checkpoint, only, run_jobs
from tests.support.pictures import draw_text, encode
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.engine.job import Job, PromptDone
from vinotap_service.engine.sampling import Sampling
from vinotap_service.tasks.generate.request import RawPrompt, Request

WIDE, SMALL = draw_text("Objects 2718", (1200, 300)), draw_text("9", (300, 200), background="orange")


def score(model, source, **options):
    """The prompt's tokens as vinotap builds them, and its scores for all but the first."""
    served = models.Stages(models.load(model, **options))
    request = Request(prompts=[RawPrompt(source)]) if isinstance(source, str) else Request(messages=source)
    prompt = served.job(request).prompt
    [updates] = run_jobs(served.engine, Job(prompt, Sampling(), 0, top_logprobs=1, score_prompt=True))
    return prompt.tokens, only(PromptDone, updates)[0].scores


class Reference:
    def __init__(self, model_class, folder, inputs, ignored=None):
        with torch.no_grad():
            logits = model_class.from_pretrained(folder, dtype=torch.float32)(**inputs).logits[0, :-1]
        self.tokens = inputs["input_ids"][0].tolist()
        self.best = logits.argmax(-1).numpy()
        self.logprobs = logits.log_softmax(-1)[range(len(logits)), self.tokens[1:]].numpy()
        # Nothing trains a model to predict a picture's placeholders.
        self.counted = np.array([token != ignored for token in self.tokens[1:]])
        assert self.counted.sum() >= 500

    def assert_agrees(self, tokens, scores):
        assert tokens == self.tokens
        agreement = (np.array([one.top[0][0] for one in scores]) == self.best)[self.counted].mean()
        error = np.abs(np.array([one.logprob for one in scores]) - self.logprobs)[self.counted].max()
        print(f"{agreement:.2%} of {self.counted.sum()} top tokens agree; logprobs differ by at most {error:.4f}")
        assert agreement >= 0.99
        assert error < 0.1

    def assert_perplexity(self, tokens, scores, within):
        assert tokens == self.tokens
        ratio = np.exp((self.logprobs - np.array([one.logprob for one in scores]))[self.counted].mean())
        print(f"perplexity is {ratio:.4f} times float32's")
        assert abs(ratio - 1) <= within


@pytest.fixture(scope="module")
def text_chat():
    turns = [
        ("system", "You teach Python."),
        ("user", "What are objects?"),
        ("assistant", PROSE[:5000]),
        ("user", "Go on"),
    ]
    folder = checkpoint(TEXT_MODEL)
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], add_generation_prompt=True, return_tensors="pt"
    )
    return [Message(role, (text,)) for role, text in turns], Reference(AutoModelForCausalLM, folder, inputs)


def picture_chat(turns, detail, **processing):
    folder = checkpoint(VISION_MODEL)
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    chat = [
        {
            "role": role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts],
        }
        for role, *parts in turns
    ]
    images = [part for _, *parts in turns for part in parts if not isinstance(part, str)]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=images, return_tensors="pt", **processing)
    messages = [
        Message(role, tuple(part if isinstance(part, str) else Picture(encode(part), detail) for part in parts))
        for role, *parts in turns
    ]
    return messages, Reference(AutoModelForImageTextToText, folder, inputs, ignored=processor.image_token_id)


@pytest.fixture(scope="module")
def tiled_chat():
    return picture_chat([("user", WIDE, "What is this about?"), ("assistant", PROSE[:3000]), ("user", "Go on")], "high")


@pytest.fixture(scope="module")
def chat_of_three_pictures():
    turns = [
        ("user", "Compare ", WIDE, " with ", SMALL),
        ("assistant", PROSE[3000:4500]),
        ("user", SMALL.rotate(90), "And this?"),
        ("assistant", PROSE[4500:6000]),
        ("user", "Go on"),
    ]
    return picture_chat(turns, "low", do_image_splitting=False, do_resize=False)


CHATS = [
    (TEXT_MODEL, "text_chat"),
    pytest.param(VISION_MODEL, "tiled_chat", marks=pytest.mark.slow),
    pytest.param(VISION_MODEL, "chat_of_three_pictures", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("model", "chat"), CHATS)
def test_fp16_weights_agree_on_the_next_token(model, chat, request):
    messages, reference = request.getfixturevalue(chat)
    reference.assert_agrees(*score(model, messages, weights="fp16"))


@pytest.mark.parametrize(("model", "chat"), CHATS)
def test_default_settings_keep_the_perplexity(model, chat, request):
    messages, reference = request.getfixturevalue(chat)
    reference.assert_perplexity(*score(model, messages), within=0.03)


def raw_reference(folder, text):
    return Reference(AutoModelForCausalLM, folder, AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt"))


@pytest.mark.slow
def test_gpt2():
    raw_reference(checkpoint(GPT2_MODEL), PROSE[:3000]).assert_agrees(*score(GPT2_MODEL, PROSE[:3000], weights="fp16"))


def test_qwen3_with_random_weights(tiny_checkpoint, tiny_export):
    raw_reference(tiny_checkpoint, PROSE[:3000]).assert_agrees(*score(tiny_export, PROSE[:3000]))
