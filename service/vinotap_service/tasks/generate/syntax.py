"""How the reply to a chat marks its thought and its calls."""

from dataclasses import replace

from vinotap_service.chat.reply.choice import Style
from vinotap_service.chat.template import begun_parts
from vinotap_service.engine.guide import Thought
from vinotap_service.tasks.generate.resolve import Resolved
from vinotap_service.tasks.model import ServedModel

_TAG_TOKENS = 32  # more than any tag takes


def reply_style(plain: Style, prompt: list[int], resolved: Resolved, model: ServedModel, had_calls: bool) -> Style:
    template, vocabulary, request = model.processor.template, model.processor.vocabulary, resolved.request
    assert template
    tags, tools = template.thought_tags, tuple(request.tool_use.offered)
    thought, answer = begun_parts(request.begun, tags, resolved.thinks)
    if thought or answer:
        is_open = resolved.thinks and not answer
    else:
        is_open = bool(tags and vocabulary.decode(prompt[-_TAG_TOKENS:]).rstrip().endswith(tags.openings[0]))
    calls = template.calls if tools or template.calls.answer_opening else None
    # A model that has seen calls may write more of them, though it may not call.
    muted = template.calls.tags if not calls and (had_calls or request.tool_use.tools) else ()
    syntax = replace(plain.syntax, thought=tags, starts_in_thought=is_open, calls=calls, tools=tools, muted=muted)
    continues = bool(answer or (thought and is_open))
    spaced = vocabulary.spaces_first_word or template.spaces_replies
    return replace(
        plain,
        syntax=replace(syntax, continues=continues),
        drop_first_space=spaced and not continues and request.output.format is None,
        inline_thoughts=model.settings.chat.reasoning_format == "inline",
        single_call=not request.tool_use.several_calls,
    )


def banned_tokens(style: Style, model: ServedModel) -> tuple[int, ...]:
    """The token that opens a call, where calls are muted and their opening is one token."""
    tokens = model.processor.tokenizer.encode_continuation("".join(style.syntax.muted[:1]))
    return tuple(tokens) if len(tokens) == 1 else ()


def guided_thought(style: Style, model: ServedModel) -> Thought | None:
    """With no budget yet. None if the reply can have no thought."""
    template, syntax, tokens = model.processor.template, style.syntax, model.processor.tokenizer.encode_continuation
    tags = syntax.thought
    if not (tags and template and template.can_think) or (syntax.continues and not syntax.starts_in_thought):
        return None
    return Thought(
        opening=tags.openings[0].encode(),
        closing=tags.closing.encode(),
        open_at_start=syntax.starts_in_thought,
        budget=None,
        forced_closing=tokens(tags.padding + tags.closing) + tokens(tags.gap),
        gap=tokens(tags.gap),
        last_character=tokens(tags.closing[-1]),
    )
