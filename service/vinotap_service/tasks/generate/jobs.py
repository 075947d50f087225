"""Makes the engine's jobs from a prepared request, and from a choice of what it is given."""

import math
from dataclasses import dataclass, replace

from vinotap_service.chat.reply.events import Lever
from vinotap_service.config.schema import SamplingOptions
from vinotap_service.engine.guide import Guidance
from vinotap_service.engine.job import Job
from vinotap_service.models.variants import variant_of
from vinotap_service.tasks.generate.defaults import layered, to_sampling
from vinotap_service.tasks.generate.prepare import Prepared
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.model import ServedModel

_LOOKAHEAD_DEFAULTS = SamplingOptions(min_p=0.05)  # without it, broken words win
_UNBOUNDED_THOUGHT = 1024  # tokens that a thought with no budget is taken to have


@dataclass(frozen=True, slots=True)
class Plan:
    """The rank, lookahead, thinking budget and image detail that are chosen for a request."""

    rank: int
    lookahead: bool
    thought_budget: int | None
    detail_drops: int = 0  # how far down Prepared.cheaper the prompt is
    given_up: tuple[Lever, ...] = ()

    @property
    def thought_tokens(self) -> int:
        return _UNBOUNDED_THOUGHT if self.thought_budget is None else self.thought_budget


def make_jobs(plan: Plan, resolved: Resolved, prepared: Prepared, model: ServedModel) -> list[Job]:
    request, output, budget = resolved.request, resolved.request.output, resolved.request.budget
    options, bias, lookahead = (
        resolved.sampling,
        {**request.logit_bias, **dict.fromkeys(prepared.banned, -math.inf)},
        resolved.lookahead if plan.lookahead else None,
    )
    if lookahead:
        options = layered(options, _LOOKAHEAD_DEFAULTS)
        bias |= dict.fromkeys(() if resolved.thinks else _thought_openers(model), -math.inf)
    guided = prepared.grammar or plan.thought_budget is not None
    thought = replace(prepared.thought, budget=plan.thought_budget) if prepared.thought and guided else None
    sampling, typical, jobs = to_sampling(options, bias, request.seed), long_answer(model) + plan.thought_tokens, []
    own_ends = frozenset[int]() if output.ignore_eos else model.processor.end_tokens_of(bool(request.suffix))
    for prompt in [prepared.cheaper[plan.detail_drops - 1]] if plan.detail_drops else prepared.prompts:
        room = model.card.context_length - len(prompt.tokens)
        max_tokens = room if options.max_tokens is None else min(room, options.max_tokens)
        job = Job(
            prompt,
            sampling,
            max_tokens,
            choices=output.n,
            end_tokens=own_ends | frozenset(output.stop_token_ids),
            top_logprobs=output.top_logprobs if output.logprobs or (lookahead and lookahead.trace) else None,
            score_prompt=output.echo and output.logprobs,
            guidance=Guidance(prepared.grammar, thought) if prepared.grammar or thought else None,
            prediction=prepared.prediction,
            cache_scope=resolved.caller.tenant.encode(),
            decoding=lookahead,
            variant=resolved.adapter or variant_of(plan.rank),
            request_id=resolved.caller.request_id,
            tenant=resolved.caller.tenant,
            queue_by=min(budget.queue_by, budget.due or math.inf),
            due=budget.due,
            expected_tokens=max_tokens if output.ignore_eos else min(max_tokens, typical),
            token_seconds=budget.sla_latency_ms and budget.sla_latency_ms / 1000,
        )
        jobs.append(job)
    return jobs


def long_answer(model: ServedModel) -> int:
    """The length that nine in ten recent answers stayed within."""
    return sorted(model.answer_lengths)[len(model.answer_lengths) * 9 // 10]


def _thought_openers(model: ServedModel) -> list[int]:
    """The tags that are tokens of their own. One that is spelled out begins like any other word."""
    tags = model.processor.template.thought_tags if model.processor.template else None
    spellings = [model.processor.tokenizer.encode_continuation(opening) for opening in (tags.openings if tags else ())]
    return [tokens[0] for tokens in spellings if len(tokens) == 1]
