"""The fourth stage: runs the fitted jobs, and gives the reply's events."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from vinotap_service.chat.reply.choice import ChoiceWriter
from vinotap_service.chat.reply.events import Accepted, ChoiceEnd, Done, Event, Spending
from vinotap_service.engine.decoding.lookahead import LookaheadParams
from vinotap_service.tasks.generate.fit import Fitted
from vinotap_service.tasks.generate.prepare import Prepared
from vinotap_service.tasks.generate.request import Budget
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import ServedModel
from vinotap_service.tasks.outputs import JobOutput, OutputProcessor

_WILD_PEAK, _WILD_ALPHA = 0.5, 0.7  # of a wave, and of a fixed alpha


async def run(
    resolved: Resolved, prepared: Prepared, fitted: Fitted, model: ServedModel, meter: Meter
) -> AsyncGenerator[Event, None]:
    request, plan, n, outputs = resolved.request, fitted.plan, resolved.request.output.n, []
    for index, job in enumerate(fitted.jobs):
        writers = [ChoiceWriter(index * n + choice, model.processor.vocabulary, prepared.style) for choice in range(n)]
        written = request.prompts[index].content if request.prompts else None
        outputs.append(JobOutput(job, writers, request.output.echo, written if isinstance(written, str) else None))
    prompt_tokens = sum(len(job.prompt.tokens) for job in fitted.jobs)
    warnings = resolved.warnings + prepared.warnings + _warnings_about(resolved.lookahead if plan.lookahead else None)
    accepted, stopped = accept(resolved, model, prompt_tokens, n * len(outputs), warnings), False
    accepted = replace(accepted, dropped_messages=prepared.dropped_messages)
    processor = OutputProcessor(model, outputs, meter)
    async with aclosing(processor.events(accepted)) as events:
        async for event in events:
            stopped = stopped or (isinstance(event, ChoiceEnd) and event.reason == "stop")
            if isinstance(event, Done):
                if stopped and accepted.choices == 1:
                    model.answer_lengths.append(event.usage.completion_tokens - event.usage.reasoning_tokens)
                held = _held(request.budget, event, accepted.choices)
                event = replace(event, spending=Spending(plan.rank, plan.given_up, held, processor.cut_short))
            yield event


def accept(
    resolved: Resolved, model: ServedModel, prompt_tokens: int, choices: int, warnings: tuple[str, ...]
) -> Accepted:
    return Accepted(uuid.uuid4().hex, resolved.name, f"fp_{model.card.digest[:12]}", prompt_tokens, choices, warnings)


def _warnings_about(lookahead: LookaheadParams | None) -> tuple[str, ...]:
    if not lookahead:
        return ()
    peak = round(lookahead.offset + lookahead.amplitude, 9)
    is_wild = peak > _WILD_PEAK if lookahead.amplitude else peak >= _WILD_ALPHA
    return (f"future_entropy reaches an alpha of {min(peak, 1):g}, where text tends to fall apart.",) if is_wild else ()


def _held(budget: Budget, done: Done, choices: int) -> bool | None:
    """A deadline holds if the reply is in time; a latency target, if the tokens meet it on average."""
    verdicts = []
    if budget.deadline_ms:
        verdicts.append(time.monotonic() <= budget.arrived + budget.deadline_ms / 1000)
    if budget.sla_latency_ms and done.timing.tokens_per_second:
        verdicts.append(1000 * choices / done.timing.tokens_per_second <= budget.sla_latency_ms)
    return all(verdicts) if budget.deadline_ms or budget.sla_latency_ms else None
