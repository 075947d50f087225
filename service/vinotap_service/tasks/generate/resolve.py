"""The first stage: checks a request against its model, fills in the defaults, and gets its history and files."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace

from vinotap_service.chat.messages import Document, Message, Part, Picture, Recording, parts_of
from vinotap_service.config.schema import EntropyOptions, SamplingOptions
from vinotap_service.engine.decoding.lookahead import LookaheadParams
from vinotap_service.errors import Reason, RequestError, invalid, over_limit
from vinotap_service.media.documents.kinds import is_pdf
from vinotap_service.models.capabilities import Capability
from vinotap_service.models.variants import FULL_RANK
from vinotap_service.tasks.generate.defaults import for_request, to_lookahead
from vinotap_service.tasks.generate.history import Conversations, History
from vinotap_service.tasks.generate.request import Budget, Request, Templating
from vinotap_service.tasks.generate.revision import revised
from vinotap_service.tasks.model import Caller, Lease, ServedModel


@dataclass(frozen=True, slots=True)
class Resolved:
    request: Request
    caller: Caller
    name: str  # the one that the reply carries
    messages: list[Message]  # the request's, with a file's bytes for its URL, and a transcript for a recording
    history: History | None
    sampling: SamplingOptions
    lookahead: LookaheadParams | None
    thinks: bool
    thought_budget: int | None  # None for no limit
    ranks: list[int]  # those that it may get, highest first
    adapter: str  # "" for none
    warnings: tuple[str, ...] = ()


@asynccontextmanager
async def resolve(
    request: Request, lease: Lease, caller: Caller, conversations: Conversations | None = None
) -> AsyncIterator[Resolved]:
    """Within the context, other turns of the same conversation wait."""
    model = lease.model
    entropy = request.entropy or (EntropyOptions() if "entropy" in lease.suffix.split(":") else None)
    _check(request, entropy, model)
    thinks = _thinks(request, model, by_default=model.settings.chat.enable_thinking and not entropy)
    ranks = _allowed_ranks(request.budget, lease.suffix, model)
    stored = conversations.open(request, caller.tenant) if conversations and request.conversation_id else nullcontext()
    recordings = parts_of(request.messages, Recording)
    async with stored as history:
        if history and history.replaced:
            _check(request := revised(request, history.replaced), entropy, model)
        yield Resolved(
            request,
            caller,
            name=model.card.id + lease.suffix,
            messages=[] if history and history.repeated else await _with_files(request, model),
            history=history,
            sampling=for_request(request.sampling, model.sampling, has_tools=bool(request.tool_use.offered)),
            lookahead=to_lookahead(entropy, model.settings.entropy) if entropy else None,
            thinks=thinks,
            thought_budget=_thought_budget(request.templating, model) if thinks else 0,
            ranks=ranks,
            adapter=lease.adapter,
            warnings=(*_passed_over(request, model), *(one for part in recordings for one in part.warnings)),
        )


def _check(request: Request, entropy: EntropyOptions | None, model: ServedModel) -> None:
    model.require_tokens("logit_bias", list(request.logit_bias))
    model.require_tokens("stop_token_ids", list(request.output.stop_token_ids))
    images = [one for one in parts_of(request.messages, Picture) if not _is_pdf(one)]
    for capability, field, needed in (
        (Capability.GENERATE, "model", True),
        (Capability.LOOKAHEAD, "future_entropy", entropy),
        (Capability.SCORE_PROMPT, "echo", request.output.echo and request.output.logprobs),
        (Capability.IMAGES, images[0].field if images else "", images),
        (Capability.CHAT, "messages", request.is_chat),
        (Capability.INFILL, "suffix", request.suffix),
        (Capability.THINKING, "enable_thinking", request.templating.demanded_thinking),
    ):
        if needed:
            model.require(capability, field)


def _thinks(request: Request, model: ServedModel, by_default: bool) -> bool:
    wishes = request.templating.demanded_thinking, request.templating.hinted_thinking, by_default
    return request.is_chat and model.can(Capability.THINKING) and next(one for one in wishes if one is not None)


def _thought_budget(templating: Templating, model: ServedModel) -> int | None:
    if templating.thinking_budget is not None:
        return templating.thinking_budget
    budgets = dict(zip(("low", "medium", "high"), model.settings.chat.reasoning_budgets, strict=True))
    return budgets.get(templating.reasoning_effort or "")


def _passed_over(request: Request, model: ServedModel) -> tuple[str, ...]:
    if not request.templating.hinted_thinking or (request.is_chat and model.can(Capability.THINKING)):
        return ()
    why = f"{model.card.id} cannot think" if request.is_chat else "a raw prompt has no thinking"
    return (f"{'reasoning_effort' if request.templating.reasoning_effort else 'thinking'} was passed over: {why}.",)


def _allowed_ranks(budget: Budget, suffix: str, model: ServedModel) -> list[int]:
    loaded = ", ".join(map(str, model.ranks))
    named = [int(rank) for rank in re.findall(r":rank([0-9]+)(?=:|\Z)", suffix)[-1:]]
    if named and named[0] not in model.ranks:
        raise invalid("model", f"names a rank that is not loaded; these are: {loaded}")
    if not (allowed := [rank for rank in model.ranks if rank <= (budget.max_rank or FULL_RANK)]):
        raise invalid("max_rank", f"is below every loaded rank: {loaded}")
    if wanted := budget.active_rank_override or next(iter(named), 0):
        return [min(allowed, key=lambda rank: abs(rank - wanted))]
    lowest = {"eco-battery": 1, "balanced": model.settings.ranks.min_rank, "max-perf": FULL_RANK}[budget.power_mode]
    return [allowed[0], *(rank for rank in allowed[1:] if rank >= lowest)]


def _is_pdf(picture: Picture) -> bool:
    """Some clients send a PDF as an image."""
    source = picture.source
    return is_pdf(source) if isinstance(source, bytes) else source[:20].lower() == "data:application/pdf"


async def _with_files(request: Request, model: ServedModel) -> list[Message]:
    if not (parts := [part for one in request.messages for part in one.content if not isinstance(part, str)]):
        return request.messages
    documents = parts_of(request.messages, Document)
    if len(documents) > (limit := model.limits.max_pages):  # each has at least one page
        raise over_limit("messages", f"{len(documents)} documents", limit, "--max-pages")
    async with request.budget.waiting_for("its documents" if documents else "its images"):
        contents = iter(await model.fetcher.fetch([part for part in parts if not isinstance(part, Recording)]))

    def resolved(part: Part) -> Part:
        if not isinstance(part, Recording):
            return part if isinstance(part, str) else replace(part, source=next(contents))
        if part.transcript is None:  # it was passed over, since its turn was stored then
            raise RequestError(Reason.CONFLICT, "The conversation was deleted during the turn. Send it again.")
        return part.transcript

    return [replace(message, content=tuple(map(resolved, message.content))) for message in request.messages]
