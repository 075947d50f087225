"""A model's chat template: what it can express, and how a chat is fitted to that."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vinotap_service.chat.formats import FORMATS, thoughts
from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.jinja import Markup, Renderer
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.errors import RequestError

if TYPE_CHECKING:  # helper processes render templates without loading the tokenizers library
    from vinotap_service.chat.tokenizer import Tokenizer

_PROBE = "vinotapprobe"
_QUESTION = Message("user", ("Hello",))
_ANSWER = Message("assistant", ("Hello",))
_CALL = Message("assistant", (), tool_calls=(ToolCall("call00001", "lookup", "{}"),))
_RESULT = Message("tool", (_PROBE,), tool_call_id="call00001")


class ChatTemplate:
    """The template is tried on sample chats. Messages that it would drop are rewritten so that it shows them."""

    def __init__(
        self, source: str, special_tokens: dict[str, Any], tokenizer: "Tokenizer", sees: bool, max_json_depth: int
    ) -> None:
        self.source = source
        self._renderer = renderer = Renderer(source, special_tokens, tokenizer.escaper, max_json_depth)
        renderer.takes_strings = _PROBE in self._try([Message("user", (_PROBE,))])
        renderer.takes_parts = sees or not renderer.takes_strings
        system = Message("system", (_PROBE,))
        self._shows_system = _PROBE in self._try([system, _QUESTION])
        self._drops_first_system = self._drops([system, _QUESTION])
        self._drops_later_system = self._drops([_QUESTION, _ANSWER, system, _QUESTION])

        clues = Clues(source, self._try([_QUESTION, _CALL], tools=[Tool("lookup")]), tokenizer.is_token)
        shows_tools = _PROBE in self._try([_QUESTION], tools=[Tool(_PROBE)])
        self.calls = next(one for one in FORMATS if (shows_tools or one.tool_prompt) and one.recognises(clues))
        self.knows_tools = not self.calls.tool_prompt
        self._shows_calls = self.knows_tools and "lookup" in self._try([_QUESTION, _CALL])
        self._shows_results = self.knows_tools and not self._drops([_QUESTION, _CALL, _RESULT])
        self._shows_stray_results = self._shows_results and not self._drops([_QUESTION, _ANSWER, _RESULT])

        opened = self._try([_QUESTION])
        self._turn_end = self._try([Message("user", (_PROBE,))], open_reply=False).partition(_PROBE)[2]
        self.thought_tags = tags = self.calls.thought_tags or thoughts.tags_in(source)
        # Mentioning the closing tag proves nothing: models that cannot think also strip old thoughts.
        self.can_think = bool(tags and (tags.openings[0] in source or opened != self._try([_QUESTION], thinking=True)))
        # If the prompt ends in "Assistant:" and the history has "Assistant: Hi", a reply's first space is dropped.
        answered = self._try([_QUESTION, Message("assistant", (_PROBE,))], open_reply=False)
        self.spaces_replies = bool(opened) and answered.startswith(f"{opened} {_PROBE}")

    def render(self, chat: Chat) -> str:
        paired = _paired(chat.messages)
        messages = [self._fit(message, index, paired) for index, message in enumerate(paired)]
        if chat.tools and not self.knows_tools:
            if reminder := self.calls.reminders.get(chat.messages[-1].role):
                messages[-1] = replace(messages[-1], content=(*messages[-1].content, Markup(f"\n{reminder}")))
            messages, chat = self._with_tool_prompt(messages, chat.tools), replace(chat, tools=[])
        text = self._renderer.render(replace(chat, messages=self._fold(messages)))
        # Open the reply if the template did not. Gemma 4's fails to after a message with both text and a call.
        if self._turn_end.strip() and text.endswith(self._turn_end):
            text += self._try([_QUESTION], thinking=chat.thinking).rpartition(self._turn_end)[2]
        if tags := self.thought_tags:
            is_open = text.rstrip().endswith(tags.openings[0])
            if is_open and not chat.thinking:
                return f"{text}\n{tags.closing}{tags.gap}"
            if chat.open_thought and not is_open:
                return f"{text}{tags.openings[0]}\n"
        return text

    def _fit(self, message: Message, index: int, messages: list[Message]) -> Message:
        if message.role == "assistant" and self.thought_tags:
            message = _without_inline_thought(message)
        if message.tool_calls and not self._shows_calls:
            calls = [
                (call.name, arguments) for call, arguments in self._renderer.calls_of(message, f"messages[{index}]")
            ]
            content = (*filter(None, message.content), Markup(self.calls.write(calls, self._renderer.escape)))
            return replace(message, content=content, tool_calls=())
        self._renderer.calls_of(message, f"messages[{index}]")  # checked now, while `index` is still the caller's
        if message.role == "tool" and not self._shows_result(index, messages):
            # In plain words: a small model answers tags by copying them.
            return Message("user", (f"The tool {message.name} returned: ", *message.content))
        return message

    def _shows_result(self, index: int, messages: list[Message]) -> bool:
        if self._shows_stray_results or not self._shows_results:
            return self._shows_results
        while index and messages[index].role == "tool":
            index -= 1
        return bool(messages[index].tool_calls)

    def _with_tool_prompt(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        listed = self.calls.list_tools([tool["function"] for tool in self._renderer.describe(tools)])
        prompt = self.calls.tool_prompt.format(tools=self._renderer.escape(listed))
        if messages[0].role == "system":
            return [replace(messages[0], content=(*messages[0].content, Markup(f"\n{prompt}"))), *messages[1:]]
        if self._shows_system:
            return [Message("system", (Markup(prompt),)), *messages]
        # The template may refuse a system message, and the caller must not be refused for one of ours.
        return [replace(messages[0], content=(Markup(f"{prompt}\n"), *messages[0].content)), *messages[1:]]

    def _fold(self, messages: list[Message]) -> list[Message]:
        """Makes each system message that would be dropped the start of the user's next one."""
        folded: list[Message] = []
        folding = False
        for index, message in enumerate(messages):
            dropped = message.role == "system" and (self._drops_later_system if index else self._drops_first_system)
            if folding and (dropped or message.role == "user"):
                message = replace(message, content=(*folded.pop().content, "\n", *message.content))
            folded.append(replace(message, role="user") if dropped else message)
            folding = dropped
        return folded

    def _drops(self, messages: list[Message]) -> bool:
        text = self._try(messages)
        return bool(text) and _PROBE not in text  # a template that raises an error has dropped nothing

    def _try(self, messages: list[Message], open_reply: bool = True, **chat: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._renderer.render(Chat(messages, **chat), open_reply)
        except RequestError:
            return ""


def _paired(messages: list[Message]) -> list[Message]:
    """Gives each call an id, and each result its call's id and name. Ollama's clients send neither."""
    paired: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            numbered = enumerate(message.tool_calls)
            unanswered = [replace(call, id=call.id or f"call{index}x{number}") for number, call in numbered]
            message = replace(message, tool_calls=tuple(unanswered))
        elif message.role == "tool" and unanswered:
            call = max(unanswered, key=lambda call: (call.id == message.tool_call_id, call.name == message.name))
            unanswered.remove(call)
            message = replace(message, tool_call_id=call.id, name=call.name)
        elif message.role == "tool":
            message = replace(message, name=message.name or "unknown")
        paired.append(message)
    return paired


def _without_inline_thought(message: Message) -> Message:
    """Moves a leading <think> block to `reasoning`. Inline thoughts use those tags for every model."""
    first, [opening] = message.content[0] if message.content else None, thoughts.THINK.openings
    if not (isinstance(first, str) and first.startswith(opening) and thoughts.THINK.closing in first):
        return message
    thought, _, answer = first.removeprefix(opening).partition(thoughts.THINK.closing)
    return replace(message, content=(answer.lstrip("\n"), *message.content[1:]), reasoning=thought.strip("\n"))
