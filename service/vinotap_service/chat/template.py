"""A model's chat template: renders a whole chat, also where the template alone would lose a part of it."""

import json
import secrets
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from vinotap_service.chat.fitting import shown_results, steps_of, with_roles_shown
from vinotap_service.chat.formats import FORMATS, thoughts
from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.jinja import Markup, Renderer, compile_template
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.chat.probing import CALL, PROBE, QUESTION, RESULT, TOOLS, Abilities, abilities_of, adapt, attempt

if TYPE_CHECKING:  # helper processes render templates without loading the tokenizers library
    from vinotap_service.chat.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: dict[str, Any],
        tokenizer: "Tokenizer",
        sees: bool,
        max_json_depth: int,
        parameters: int = 0,
    ) -> None:
        self.source = source
        self._renderer = renderer = Renderer(source, special_tokens, tokenizer.escaper, max_json_depth)
        adapt(renderer, sees)
        text = partial(attempt, renderer)

        sample = text([QUESTION, CALL, RESULT], tools=TOOLS) or text([QUESTION], tools=TOOLS)
        clues = Clues(sample, tokenizer.is_token, parameters)
        shows_tools = PROBE in text([QUESTION], tools=[Tool(PROBE)])
        self.calls = next(one for one in FORMATS if (shows_tools or one.tool_prompt) and one.recognises(clues))
        self.knows_tools = not self.calls.tool_prompt
        self._without_tools = abilities_of(renderer, [], self.knows_tools)
        self._with_tools = abilities_of(renderer, TOOLS, True) if self.knows_tools else self._without_tools

        opened, thinking = text([QUESTION]), text([QUESTION], thinking=True)
        self._turn_end = text([Message("user", (PROBE,))], open_reply=False).partition(PROBE)[2]
        self.thought_tags = tags = self.calls.thought_tags or thoughts.tags_in(source)
        # Tags in the source prove nothing: templates of models that cannot think also show or strip old thoughts.
        self.can_think = bool(tags and (thinking != opened or tags.openings[0] in thinking))
        # If the prompt ends in "Assistant:" and the history has "Assistant: Hi", a reply's first space is dropped.
        answered = text([QUESTION, Message("assistant", (PROBE,))], open_reply=False)
        self.spaces_replies = bool(opened) and answered.startswith(f"{opened} {PROBE}")

    def compiled(self) -> Self:
        """Spares the first chat in another process the compiling."""
        compile_template(self.source)
        return self

    def render(self, chat: Chat) -> str:
        able = self._with_tools if chat.tools else self._without_tools
        begun, chat = (
            (chat.messages[-1], replace(chat, messages=chat.messages[:-1])) if chat.continues else (None, chat)
        )
        messages = self._fitted(chat, able)
        if not self.knows_tools and (chat.tools or chat.messages[-1].role == "tool"):
            messages = self._with_reminder(messages, chat)
        if chat.tools and not self.knows_tools:
            messages, chat = self._with_tool_prompt(messages, chat), replace(chat, tools=[])
        text = self._render(replace(chat, messages=with_roles_shown(messages, able, bool(chat.tools))), able)
        if self._turn_end.strip() and text.endswith(self._turn_end):  # the template did not open the reply
            text += attempt(self._renderer, [QUESTION], thinking=chat.thinking).rpartition(self._turn_end)[2]
        return self._with_start_of_reply(text, chat, begun)

    def _fitted(self, chat: Chat, able: Abilities) -> list[Message]:
        steps, messages = list(steps_of(chat.messages, able)), list[Message]()
        last_question = max((index for index, (one, _) in enumerate(steps) if one.role == "user"), default=-1)
        for index, (message, results) in enumerate(steps):
            if message.role == "tool":
                messages += shown_results([replace(message, name=message.name or "unknown")], able.stray_results, able)
                continue
            if message.role == "assistant" and self.thought_tags:
                message = _without_inline_thought(message)
                # As templates do, keep the thoughts of the present turn only.
                if index > last_question and not able.reasoning and (chat.thinking or not self.can_think):
                    message = self._with_inline_thought(message, self.thought_tags)
            if message.tool_calls and not able.calls:
                message = self._with_written_calls(message, in_words=not chat.tools)
            as_results = able.results and (able.calls or able.stray_results)
            messages += [message, *shown_results(results, as_results, able)]
        return messages

    def _with_inline_thought(self, message: Message, tags: thoughts.ThoughtTags) -> Message:
        if not message.reasoning:
            return message
        inside = self._renderer.escape(message.reasoning).join((tags.padding, tags.padding))
        return replace(message, content=(Markup(tags.openings[0] + inside + tags.closing), *message.content))

    def _with_written_calls(self, message: Message, in_words: bool) -> Message:
        """`in_words` is for a model that may not call now, and would copy the tags."""
        calls = [(call.name, self._renderer.arguments_of(call)) for call in message.tool_calls]
        if in_words:
            written = [
                f"I asked the tool {name} with {json.dumps(given, ensure_ascii=False)}." for name, given in calls
            ]
        else:
            written = [Markup(self.calls.write(calls, self._renderer.escape))]
        return replace(message, content=(*filter(None, message.content), *written), tool_calls=())

    def _with_reminder(self, messages: list[Message], chat: Chat) -> list[Message]:
        role = chat.messages[-1].role
        if (reminder := self.calls.reminders.get(role)) and not (role == "tool" and chat.must_call):
            return [*messages[:-1], replace(messages[-1], content=(*messages[-1].content, Markup(f"\n{reminder}")))]
        return messages

    def _with_tool_prompt(self, messages: list[Message], chat: Chat) -> list[Message]:
        listed = self.calls.list_tools(self._renderer.describe(chat.tools))
        prompt = self.calls.tool_prompt.format(tools=self._renderer.escape(listed))
        if messages[0].role == "system":
            return [replace(messages[0], content=(*messages[0].content, Markup(f"\n{prompt}"))), *messages[1:]]
        return [Message("system", (Markup(prompt),)), *messages]

    def _render(self, chat: Chat, able: Abilities) -> str:
        """Text that the template would drop or misplace before a call is put in afterwards, by a mark on the call."""
        mark, messages, preambles = secrets.token_hex(8), [], dict[str, str]()
        for index, message in enumerate(chat.messages):
            texts = [part for part in message.content if isinstance(part, str)]
            if message.tool_calls and any(texts) and len(texts) == len(message.content) and not able.preambles:
                first, *others = message.tool_calls
                preambles[str(index)] = self.calls.preamble.format(self._renderer.join(texts))
                marked = replace(first, name=f"{first.name}{mark}{index}{mark}")
                message = replace(message, content=(), tool_calls=(marked, *others))
            messages.append(message)
        parts = self._renderer.render(replace(chat, messages=messages)).split(mark)
        for at in range(1, len(parts), 2):
            before, start, after = parts[at - 1].rpartition(self.calls.call_start)
            parts[at - 1] = before + preambles.pop(parts[at], "") + start + after
        return "".join(parts[::2])

    def _with_start_of_reply(self, text: str, chat: Chat, begun: Message | None) -> str:
        thought, answer = map(self._renderer.escape, begun_parts(begun, self.thought_tags, chat.thinking))
        if tags := self.thought_tags:
            is_open, thought = text.rstrip().endswith(tags.openings[0]), thought if chat.thinking else ""
            if not is_open and (thought or (chat.open_thought and not answer)):
                text, is_open = text + tags.openings[0] + tags.padding, True
            text += thought
            if is_open and (answer or not chat.thinking):
                text += tags.padding + tags.closing + tags.gap
        opening = "".join(self.calls.answer_opening) + " " * (self.spaces_replies and not answer.startswith(" "))
        return text + opening + answer if answer else text


def begun_parts(begun: Message | None, tags: thoughts.ThoughtTags | None, thinking: bool) -> tuple[str, str]:
    """The thought and the answer with which a caller began the reply."""
    if not begun:
        return "", ""
    begun = _without_inline_thought(begun) if tags else begun
    answer, [opening] = "".join(map(str, begun.content)), thoughts.THINK.openings
    if thinking and answer.startswith(opening):  # and is not closed yet
        return answer.removeprefix(opening).lstrip("\n"), ""
    return begun.reasoning, answer


def _without_inline_thought(message: Message) -> Message:
    """Moves a leading <think> block to `reasoning`. Inline thoughts use those tags for every model."""
    first, [opening] = message.content[0] if message.content else None, thoughts.THINK.openings
    if not (isinstance(first, str) and first.startswith(opening) and thoughts.THINK.closing in first):
        return message
    thought, _, answer = first.removeprefix(opening).partition(thoughts.THINK.closing)
    return replace(message, content=(answer.lstrip("\n"), *message.content[1:]), reasoning=thought.strip("\n"))
