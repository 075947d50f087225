"""The second stage: reads documents, renders and tokenizes the prompts, cuts images, and writes the grammar."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from vinotap_service.chat.grammar import CallRule, OutputFormat
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.chat.reply.choice import Style
from vinotap_service.chat.reply.parser import Syntax
from vinotap_service.chat.tokenizer import TooManyTokensError
from vinotap_service.engine.guide import Thought
from vinotap_service.engine.job import Prompt
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.models.capabilities import Capability
from vinotap_service.tasks.generate.documents import with_documents_read
from vinotap_service.tasks.generate.history import History
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.generate.syntax import banned_tokens, guided_thought, reply_style
from vinotap_service.tasks.generate.truncation import truncated
from vinotap_service.tasks.model import ServedModel
from vinotap_service.tasks.processor import Processor

_IMAGE_NOTE = "[image]"
_SHORT_REPLY = 256  # tokens
_THINKING_SWITCHES = "enable_thinking", "thinking"


@dataclass(frozen=True, slots=True)
class Prepared:
    prompts: list[Prompt]
    style: Style  # how the reply is parsed
    grammar: str  # empty for none
    prediction: list[int]
    thought: Thought | None = None  # with no budget yet
    cheaper: tuple[Prompt, ...] = ()  # the chat with ever fewer tiles, if the request's budget could call for it
    kept_turns: int = 0  # of the conversation's history
    warnings: tuple[str, ...] = ()
    dropped_messages: int = 0  # of the request's own
    banned: tuple[int, ...] = ()  # tokens that the reply may not have


async def prepare(resolved: Resolved, model: ServedModel) -> Prepared:
    output, processor, waiting_for = resolved.request.output, model.processor, resolved.request.budget.waiting_for
    calls, grammar = _call_rule(resolved, processor), ""
    if calls or output.format:
        if output.ignore_eos:
            raise invalid("ignore_eos", "cannot be combined with a format or enforced tools, which end the reply")
        if not processor.end_tokens.issuperset(output.stop_token_ids):
            raise invalid(
                "stop_token_ids", "can hold only the model's own end tokens beside a format or enforced tools"
            )
        async with waiting_for("its grammar to be compiled"):
            grammar = await processor.grammar(_output_rule(resolved, processor), calls)
    try:
        async with waiting_for("its prediction to be tokenized"):
            limit = model.card.context_length
            prediction = await processor.plain_tokens(output.prediction, limit) if output.prediction else []
    except TooManyTokensError as error:
        raise invalid("prediction", f"has {error.amount} tokens, which no reply in this context can") from None
    is_json = bool(output.format and output.format.kind == "json_schema")
    is_free = not (grammar or resolved.request.budget.is_tight) and resolved.thought_budget is None
    style = Style(Syntax(formatted=output.format is not None, free_thought=is_free), output.stop, is_json=is_json)
    prepared = Prepared([], style, grammar, prediction)
    room, field = model.card.context_length - (resolved.sampling.max_tokens != 0), "messages"
    try:
        if resolved.messages:
            prepared = await _with_documents(prepared, resolved, model, room)
            _require_usable(prepared.prompts[0], field, model)
        async with waiting_for("its prompts to be tokenized"):
            for raw in resolved.request.prompts:
                field = raw.field
                if suffix := resolved.request.suffix:
                    prompt = await processor.infill_prompt(raw.content, suffix, room)
                else:
                    prompt = await processor.raw_prompt(raw.content, room)
                prepared.prompts.append(_require_usable(prompt, field, model))
    except TooManyTokensError as error:
        # LangChain and LiteLLM recognise an overflow by these opening words.
        message = (
            f"This model's maximum context length is {model.card.context_length} tokens, for the prompt and the reply "
            f"together. However, your prompt has {error.amount} tokens. Please shorten it."
        )
        raise RequestError(Reason.CONTEXT_LENGTH_EXCEEDED, message, field) from None
    return prepared


def chat_of(messages: list[Message], resolved: Resolved, processor: Processor) -> Chat:
    request = resolved.request
    variables = {key: value for key, value in request.templating.variables.items() if key not in _THINKING_SWITCHES}
    return Chat(
        messages,
        request.tool_use.offered,
        resolved.thinks,
        # A grammar starts where the thought ends, so with one the model gets no say in whether it thinks.
        open_thought=resolved.thinks and bool(request.output.format or _call_rule(resolved, processor)),
        variables=variables,
        tenant=resolved.caller.tenant,
        effort=request.templating.reasoning_effort,
        must_call=request.tool_use.mode == "required",
        continues=request.begun is not None,
    )


async def _with_documents(prepared: Prepared, resolved: Resolved, model: ServedModel, room: int) -> Prepared:
    read, warnings = await with_documents_read(resolved, model)
    whole = read.history.chat(read.messages, len(read.history.turns)) if read.history else read.messages
    renders = any(picture.page for picture in Chat(whole).pictures)
    async with read.request.budget.waiting_for("its pages to be rendered" if renders else "its chat to be prepared"):
        prepared = await _with_chat_that_fits(prepared, read, model, room)
    return replace(prepared, warnings=warnings + prepared.warnings)


async def _with_chat_that_fits(prepared: Prepared, resolved: Resolved, model: ServedModel, room: int) -> Prepared:
    async def fits(messages: list[Message]) -> bool:
        try:
            await _with_chat(prepared, replace(resolved, messages=messages), model, _prompt_room(resolved, model))
        except TooManyTokensError:
            return False
        return True

    # A chat that only just fits would get a reply of a few tokens, and then do so at every turn.
    enough = max(_prompt_room(resolved, model), room - _SHORT_REPLY) if resolved.request.truncate else room
    try:
        return await _with_chat(prepared, resolved, model, enough)
    except TooManyTokensError:
        if not resolved.request.truncate:
            raise
    kept = await truncated(resolved.messages, fits)
    prepared = await _with_chat(prepared, replace(resolved, messages=kept), model, room)
    return replace(prepared, dropped_messages=len(resolved.messages) - len(kept))


def _prompt_room(resolved: Resolved, model: ServedModel) -> int:
    """What the context has for a prompt that leaves room for a reply."""
    context = model.card.context_length
    return context - min(resolved.sampling.max_tokens or context, context // 4)


async def _with_chat(prepared: Prepared, resolved: Resolved, model: ServedModel, room: int) -> Prepared:
    processor, history, built = model.processor, resolved.history, dict[tuple[int, bool], list[Prompt]]()
    may_lower = resolved.request.budget.is_tight and model.can(Capability.LOW_DETAIL)

    def chat_with(turns: int) -> Chat:
        return chat_of(history.chat(resolved.messages, turns) if history else resolved.messages, resolved, processor)

    async def build(turns: int, max_length: int, zoom: bool = False) -> list[Prompt]:
        if (turns, zoom) not in built:
            chat = chat_with(turns)
            if not model.can(Capability.IMAGES):  # the conversation may have begun with another model
                chat = replace(chat, messages=[one.map_images(lambda _: _IMAGE_NOTE) for one in chat.messages])
            reply_tokens = resolved.sampling.max_tokens or 0
            built[turns, zoom] = await processor.chat_prompts(chat, max_length, may_lower, zoom, reply_tokens)
        return built[turns, zoom]

    async def fits(turns: int, share: float) -> bool:
        """Whether the chat stays within a share of each limit, and leaves room for a reply."""
        chat, limits, max_length = chat_with(turns), model.limits, int(share * _prompt_room(resolved, model))
        counts = (
            (len(chat.messages), limits.max_messages),
            (sum(not picture.page for picture in chat.pictures), limits.max_images),
            (sum(message.pages for message in chat.messages), limits.max_pages),
        )
        if any(count > share * limit for count, limit in counts):
            return False
        try:
            return len((await build(turns, max_length))[0].tokens) <= max_length
        except TooManyTokensError:
            return False

    kept = await _turns_to_keep(history, fits)
    # Turns are chosen before any zoom on small print, so that none is dropped for the sake of one.
    has_pictures = bool(chat_with(kept).pictures)
    prompt, *cheaper = await build(kept, room, zoom=has_pictures)
    unseen = has_pictures and not model.can(Capability.IMAGES)
    warning = f"{model.card.id} takes only text, so each image of the earlier turns reached it as {_IMAGE_NOTE}."
    had_calls = any(message.tool_calls for message in chat_with(kept).messages)
    style = reply_style(prepared.style, prompt.tokens, resolved, model, had_calls)
    return replace(
        prepared,
        prompts=[prompt],
        style=style,
        thought=guided_thought(style, model),
        cheaper=tuple(cheaper),
        kept_turns=kept,
        warnings=(warning,) if unseen else (),
        banned=banned_tokens(style, model),
    )


async def _turns_to_keep(history: History | None, fits: Callable[[int, float], Awaitable[bool]]) -> int:
    """Dropping a turn loses the cached prefix, so enough go at once to free half of the room."""
    if not (count := len(history.turns) if history else 0) or await fits(count, 1):
        return count
    low, high = 0, count - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if await fits(middle, 0.5) else (low, middle - 1)
    return low or int(await fits(1, 1))


def _require_usable(prompt: Prompt, field: str, model: ServedModel) -> Prompt:
    if not prompt.tokens:
        raise invalid(field, "is empty, and this model needs at least one token to go on from")
    model.require_tokens(field, prompt.tokens)
    return prompt


def _output_rule(resolved: Resolved, processor: Processor) -> OutputFormat | None:
    output, template = resolved.request.output.format, processor.template
    return (
        replace(output, opening=template.calls.answer_opening) if output and template and resolved.messages else output
    )


def _call_rule(resolved: Resolved, processor: Processor) -> CallRule | None:
    """No grammar for a tool-trained model that may choose, since it would force the order of the arguments."""
    use, template = resolved.request.tool_use, processor.template
    if not (template and (tools := use.offered)):
        return None
    required = use.mode == "required"
    if required or resolved.request.output.format or not template.knows_tools or any(tool.strict for tool in tools):
        return CallRule(
            template.calls, tuple(one for one in tools if use.name in ("", one.name)), required, use.several_calls
        )
    return None
