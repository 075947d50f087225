"""Decides what a request's thinking, tools and format mean for its prompt, its sampling and its reply."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from vinotap_service.chat.formats.thoughts import ThoughtTags
from vinotap_service.chat.grammar import CallRule, GrammarCompiler
from vinotap_service.chat.messages import Chat
from vinotap_service.chat.reply.choice import Style
from vinotap_service.chat.reply.parser import Syntax
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.guide import Guidance, Thought
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.serving.request import Request

_TAG_TOKENS = 32  # more than any tag takes


@dataclass(frozen=True, slots=True)
class ThinkingOptions:
    enable_thinking: bool = False
    reasoning_format: str = "separate"
    reasoning_budgets: tuple[int, ...] = (512, 2048, 8192)  # for low, medium and high


class Shaper:
    def __init__(
        self,
        template: ChatTemplate | None,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        grammars: GrammarCompiler,
        options: ThinkingOptions,
    ) -> None:
        self.can_think = bool(template and template.can_think)
        self._template = template
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._options = options
        self._budgets: Mapping[str | None, int] = dict(
            zip(("low", "medium", "high"), options.reasoning_budgets, strict=True)
        )

    def chat(self, request: Request) -> Chat:
        thinking = self.thinks(request)
        variables = {key: value for key, value in request.template_variables.items() if key != "enable_thinking"}
        # A grammar starts where the thought ends, so with one the model gets no say in whether it thinks.
        open_thought = thinking and bool(request.output_format or self._call_rule(request))
        return Chat(request.messages, request.offered_tools, thinking, open_thought, variables, request.tenant)

    async def grammar(self, request: Request) -> LLMatcher | None:
        calls = self._call_rule(request)
        if not (calls or request.output_format):
            return None
        if request.ignore_eos:
            raise invalid("ignore_eos", "cannot be combined with a format or enforced tools, which end the reply")
        return await asyncio.to_thread(self._grammars.compile, request.output_format, calls)

    def shape(self, request: Request, prompt: list[int], grammar: LLMatcher | None) -> tuple[Guidance | None, Style]:
        style = Style(Syntax(formatted=request.output_format is not None), request.stop)
        if not (request.messages and self._template):
            return Guidance(grammar) if grammar else None, style
        tags = self._template.thought_tags
        is_open = bool(tags and self._vocabulary.decode(prompt[-_TAG_TOKENS:]).rstrip().endswith(tags.openings[0]))
        calls = self._template.calls if request.offered_tools else None
        spaced = self._vocabulary.spaces_first_word or self._template.spaces_replies
        style = Style(
            replace(style.syntax, thought=tags, starts_in_thought=is_open, calls=calls),
            request.stop,
            drop_first_space=spaced and request.output_format is None,
            inline_thoughts=self._options.reasoning_format == "inline",
            single_call=not request.several_calls,
        )
        thought = None
        if tags and self.can_think:
            budget = self.thought_budget(request)
            thought = self._thought(tags, is_open, budget) if grammar or budget is not None else None
        return Guidance(grammar, thought) if grammar or thought else None, style

    def thought_budget(self, request: Request) -> int | None:
        """None for no limit."""
        if not (request.messages and self.thinks(request)):
            return 0
        return self._budgets.get(request.reasoning_effort) if request.thought_limit is None else request.thought_limit

    def thought_openers(self) -> list[int]:
        """The tags that are tokens of their own. One that is spelled out begins like any other word."""
        tags = self._template.thought_tags if self._template else None
        spellings = [self._tokenizer.encode_continuation(opening) for opening in (tags.openings if tags else ())]
        return [tokens[0] for tokens in spellings if len(tokens) == 1]

    def thinks(self, request: Request) -> bool:
        asked = request.thinking
        if asked and not self.can_think:
            field = "reasoning_effort" if request.reasoning_effort else "enable_thinking"
            raise RequestError(
                Reason.UNSUPPORTED, f"This model's chat template has no thinking; leave out {field}.", field
            )
        return self.can_think and (self._options.enable_thinking if asked is None else asked)

    def _call_rule(self, request: Request) -> CallRule | None:
        """A model that was trained on tools, and may choose, is left free: a grammar would fix its arguments' order."""
        if not (self._template and (tools := request.offered_tools)):
            return None
        required = request.tool_mode == "required"
        if required or request.output_format or not self._template.knows_tools or any(tool.strict for tool in tools):
            allowed = [tool for tool in tools if request.tool_name in ("", tool.name)]
            return CallRule(self._template.calls, allowed, required, request.several_calls)
        return None

    def _thought(self, tags: ThoughtTags, is_open: bool, budget: int | None) -> Thought:
        def tokens(text: str) -> list[int]:
            return self._tokenizer.encode_continuation(text)

        return Thought(
            opening=tags.openings[0].encode(),
            closing=tags.closing.encode(),
            open_at_start=is_open,
            budget=budget,
            bytes_of=self._vocabulary.__getitem__,
            forced_closing=tokens(f"\n{tags.closing}") + tokens(tags.gap),
            gap=tokens(tags.gap),
            last_character=tokens(tags.closing[-1]),
        )
