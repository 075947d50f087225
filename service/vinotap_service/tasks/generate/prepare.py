"""The second stage: renders and tokenizes the prompts, cuts their images, and writes the grammar."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from vinotap_service.chat.grammar import CallRule
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.chat.reply.choice import Style
from vinotap_service.chat.reply.parser import Syntax
from vinotap_service.chat.tokenizer import TooManyTokensError
from vinotap_service.engine.guide import Thought
from vinotap_service.engine.job import Prompt
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.models.capabilities import Capability
from vinotap_service.tasks.generate.history import History
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.model import ServedModel
from vinotap_service.tasks.processor import Processor

_TAG_TOKENS = 32  # more than any tag takes
_IMAGE_NOTE = "[image]"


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


async def prepare(resolved: Resolved, model: ServedModel) -> Prepared:
    output, processor = resolved.request.output, model.processor
    calls, grammar = _call_rule(resolved, processor), ""
    if calls or output.format:
        if output.ignore_eos:
            raise invalid("ignore_eos", "cannot be combined with a format or enforced tools, which end the reply")
        grammar = await processor.grammar(output.format, calls)
    try:
        prediction = (
            await processor.plain_tokens(output.prediction, model.card.context_length) if output.prediction else []
        )
    except TooManyTokensError as error:
        raise invalid("prediction", f"has {error.amount} tokens, which no reply in this context can") from None
    prepared = Prepared([], Style(Syntax(formatted=output.format is not None), output.stop), grammar, prediction)
    room, field = model.card.context_length - (resolved.sampling.max_tokens != 0), "messages"
    try:
        if resolved.messages:
            prepared = await _with_chat(prepared, resolved, model, room)
            _require_usable(prepared.prompts[0], field, model)
        for raw in resolved.request.prompts:
            field = raw.field
            prepared.prompts.append(_require_usable(await processor.raw_prompt(raw.content, room), field, model))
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
    variables = {key: value for key, value in request.templating.variables.items() if key != "enable_thinking"}
    # A grammar starts where the thought ends, so with one the model gets no say in whether it thinks.
    open_thought = resolved.thinks and bool(request.output.format or _call_rule(resolved, processor))
    return Chat(messages, request.tool_use.offered, resolved.thinks, open_thought, variables, resolved.caller.tenant)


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
        chat, limits, context = chat_with(turns), model.limits, model.card.context_length
        max_length = int(share * (context - min(resolved.sampling.max_tokens or context, context // 4)))
        if len(chat.pictures) > share * limits.max_images or len(chat.messages) > share * limits.max_messages:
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
    style, thought = _reply_syntax(prepared.style, prompt.tokens, resolved, model)
    extras = thought, tuple(cheaper), kept, (warning,) if unseen else ()
    return Prepared([prompt], style, prepared.grammar, prepared.prediction, *extras)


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


def _reply_syntax(
    plain: Style, prompt: list[int], resolved: Resolved, model: ServedModel
) -> tuple[Style, Thought | None]:
    """How the reply to a chat marks its thought and its calls."""
    template, vocabulary, request = model.processor.template, model.processor.vocabulary, resolved.request
    assert template
    tags, tokens = template.thought_tags, model.processor.tokenizer.encode_continuation
    is_open = bool(tags and vocabulary.decode(prompt[-_TAG_TOKENS:]).rstrip().endswith(tags.openings[0]))
    calls = template.calls if (tools := tuple(request.tool_use.offered)) else None
    style = replace(
        plain,
        syntax=replace(plain.syntax, thought=tags, starts_in_thought=is_open, calls=calls, tools=tools),
        drop_first_space=(vocabulary.spaces_first_word or template.spaces_replies) and request.output.format is None,
        inline_thoughts=model.settings.chat.reasoning_format == "inline",
        single_call=not request.tool_use.several_calls,
    )
    if not (tags and template.can_think):
        return style, None
    return style, Thought(
        opening=tags.openings[0].encode(),
        closing=tags.closing.encode(),
        open_at_start=is_open,
        budget=None,
        forced_closing=tokens(f"\n{tags.closing}") + tokens(tags.gap),
        gap=tokens(tags.gap),
        last_character=tokens(tags.closing[-1]),
    )
