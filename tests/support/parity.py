"""Runs requests through the stages and the engine, and compares every row of logits with transformers' in float32."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from tests.support import models
from tests.support.models import PROSE, only, run_jobs
from vinotap_service.chat.messages import Message
from vinotap_service.config.schema import SamplingOptions
from vinotap_service.engine.core import Engine
from vinotap_service.engine.decoding.draft_lengths import DraftLengths
from vinotap_service.engine.job import PromptDone, Started, Token
from vinotap_service.engine.sampling import Sampler
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.tasks.generate.request import Output, Request

EXACT = {"KV_CACHE_PRECISION": "f32"}
TOLERANCE = 2e-3


class Model:
    def __init__(self, built, step_tokens=256, **options):
        self.served = models.Stages(models.load(built.export, ov_config=EXACT, **options), step_tokens)
        self._known = {}
        self.folder = built.checkpoint
        kind = "AutoModelForImageTextToText" if self.served.card.vision else "AutoModelForCausalLM"
        self.reference = getattr(transformers, kind).from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation="eager"
        )

    def job(self, *parts, n=1):
        options = SamplingOptions(max_tokens=40, temperature=1)
        request = Request(
            [Message("user", parts)], sampling=options, output=Output(n, ignore_eos=True), seed=len(parts[-1])
        )
        return self.served.job(request)

    def picture_inputs(self, job, parts, **processing):
        """What the model's own processor makes of the message, after checking that its tokens are the job's."""
        processor = transformers.AutoProcessor.from_pretrained(self.folder)
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(self.folder, backend="pil")
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        chat = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)
        images = [part for part in parts if not isinstance(part, str)]
        inputs = processor(text=text, images=images, return_tensors="pt", **processing)
        assert inputs.pop("input_ids")[0].tolist() == job.prompt.tokens
        return {name: value for name, value in inputs.items() if name in ("pixel_values", "image_position_ids")}

    def expected(self, tokens, rows, **inputs):
        """The reference's logits after each of the last `rows` tokens."""
        ids = torch.tensor([tokens])
        if "image_position_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == self.reference.config.image_token_id).long()
        with torch.no_grad():
            return self.reference(input_ids=ids, **inputs, use_cache=False, logits_to_keep=rows).logits[0].numpy()

    def assert_matches(self, *jobs, beside=(), **inputs):
        """Runs jobs together, and compares the logits of every token of every choice. Returns the cached tokens.

        The jobs `beside` them run too, but are not compared.
        """
        seen, pick = {}, Sampler.pick

        def recording(sampler, logits):
            token = pick(sampler, logits)
            seen.setdefault(sampler, []).append((token, logits.copy()))
            return token

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sampler, "pick", recording)
            updates = run_jobs(self.served.engine, *beside, *jobs, guide=self.served.guide)[len(beside) :]
        for job, own in zip(jobs, updates, strict=True):
            choices = [picks for sampler, picks in seen.items() if sampler._sampling is job.sampling]
            assert [len(picks) for picks in choices] == [job.max_tokens] * job.choices
            assert len(only(Token, own)) == job.max_tokens * job.choices
            for picks in choices:
                self.reply, logits = zip(*picks, strict=True)
                sequence = (*job.prompt.tokens, *self.reply[:-1])
                if sequence not in self._known:
                    self._known[sequence] = self.expected(list(sequence), len(logits), **inputs)
                assert self._known[sequence].std() > 100 * TOLERANCE
                assert np.abs(np.stack(logits) - self._known[sequence]).max() < TOLERANCE
        return [only(Started, one)[0].cached_tokens for one in updates]

    def assert_scores_match(self, job, beside=(), **inputs):
        """Compares the log probability of every token of the prompt."""
        tokens = tuple(job.prompt.tokens)
        if ("scores", tokens) not in self._known:
            logits = torch.from_numpy(self.expected(list(tokens), len(tokens), **inputs))
            self._known["scores", tokens] = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()
        *_, updates = run_jobs(self.served.engine, *beside, replace(job, max_tokens=0, score_prompt=True))
        scores = [one.logprob for one in only(PromptDone, updates)[0].scores]
        assert np.abs(scores - self._known["scores", tokens]).max() < TOLERANCE

    def assert_matches_in_every_way(self, *parts, **inputs):
        """One message: alone, from the cache, forked, drafted, chunked, and batched with a longer one."""
        job, runner = self.job(*parts), self.served.engine._runner
        length = len(job.prompt.tokens)
        assert length >= 600
        self.restart(step_tokens=4096, speculation=False)
        assert self.assert_matches(job, **inputs) == [0]
        wrong_twice = [token + (index in (9, 25)) for index, token in enumerate(self.reply)]
        assert self.assert_matches(job, **inputs)[0] > length - 40
        self.assert_matches(replace(job, choices=3), **inputs)
        self.assert_scores_match(job, **inputs)

        chunks, run = [], runner.run
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "run", lambda step: chunks.extend(step) or run(step))
            patch.setattr(DraftLengths, "observe", lambda *timing: None)  # or a slow moment could end the drafts
            self.restart()
            self.assert_matches(replace(job, prediction=wrong_twice), **inputs)
        kept = [(after.start - one.start - 1, one.drafted) for one, after in pairwise(chunks) if one.drafted]
        assert any(accepted > 0 for accepted, _ in kept)
        assert any(accepted < drafted for accepted, drafted in kept)

        self.restart(step_tokens=45)
        assert self.assert_matches(job, **inputs) == [0]
        self.assert_scores_match(job, **inputs)
        self.restart(step_tokens=200)
        longer = replace(self.job(PROSE[4000:][: 6 * length]), max_tokens=100)
        assert len(longer.prompt.tokens) > length
        assert self.assert_matches(job, beside=[longer], **inputs) == [0]
        self.assert_scores_match(job, beside=[longer], **inputs)

    def restart(self, **config):
        """With an empty cache."""
        runner = self.served.engine._runner
        self.served.engine = Engine(runner, runner.scheduler_config(SchedulerConfig(**config)), 2**26)
