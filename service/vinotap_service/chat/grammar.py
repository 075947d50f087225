"""Compiles output formats and tool calls into llguidance grammars."""

import json
import re
import threading
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark

from vinotap_service.chat.formats.calls import HermesCalls, Tool
from vinotap_service.chat.jsontext import read_object
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.limits import MIB
from vinotap_service.lru import SizedCache

# Fixed whitespace: a model cannot fill its reply with blanks, and more tokens are forced, which is faster.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}
_CACHED_GRAMMARS = 32


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "choice"]
    value: str | tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CallRule:
    syntax: HermesCalls
    tools: list[Tool]
    required: bool
    several: bool


class GrammarCompiler:
    """Slow at first, so call it off the event loop. Safe to share between threads."""

    def __init__(
        self, tokenizer: Tokenizer, token_bytes: list[bytes], end_tokens: frozenset[int], max_depth: int
    ) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = token_bytes
        self._built: LLTokenizer | None = None
        self._end_tokens = end_tokens
        self._max_depth = max_depth
        self._lock = threading.Lock()
        self._compiled: SizedCache[str, LLMatcher] = SizedCache(_CACHED_GRAMMARS * MIB)

    def compile(self, output: OutputFormat | None, calls: CallRule | None) -> LLMatcher:
        """With both, the reply is either calls or the output. The result is shared, so copy it before use."""
        rules = self._call_rules(calls, free_text=output is None) if calls else []
        starts = ["calls"] if calls else []
        if output and not (calls and calls.required):
            rules.append(f"output: {self._output_rule(output)}")
            starts.append("output")
        lark = "\n".join([f"start: {' | '.join(starts)}", *rules])
        if matcher := self._compiled.get(lark):
            return matcher
        matcher = LLMatcher(self._llguidance_tokenizer(), LLMatcher.grammar_from_lark(lark), log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing can satisfy
        if matcher.is_error():
            field = "output_format" if "output" in starts else "tools"
            why = _cause_in(matcher.get_error())
            raise RequestError(Reason.UNSUPPORTED, f"The grammar for {field} cannot be enforced: {why}.", field)
        self._compiled.put(lark, matcher, MIB + 50 * len(lark))  # its true size is unknown
        return matcher

    def _output_rule(self, output: OutputFormat) -> str:
        if not isinstance(output.value, str):
            if not output.value:
                raise invalid("output_format", "has no choices")
            return " | ".join(map(_literal, output.value))
        if output.kind == "regex":
            return _regex(output.value)
        return _json(read_object(output.value, "output_format", self._max_depth), exact=True)

    def _call_rules(self, rule: CallRule, free_text: bool) -> list[str]:
        syntax = rule.syntax
        opening, closing, (left, right) = self._tag(syntax.opening), self._tag(syntax.closing), syntax.padding
        in_block = f" ({_literal(syntax.separator)} call)*" if rule.several and syntax.separator else ""
        blocks = f" ({_literal(syntax.between_blocks)} {opening} block)*" if rule.several and not in_block else ""
        if rule.required or not free_text:
            rules = [f"calls: {opening} block{blocks}"]
        elif opening.startswith('"'):
            rules = [f"calls: TEXT | lead block{blocks}", f"lead[lazy]: TEXT {opening}", r"TEXT: /(.|\n)*/"]
        else:
            rules = [f"calls: TEXT ({opening} block{blocks})?", r"TEXT: /(.|\n)*/"]
        rules.append(f"block: {_literal(left)} call{in_block} {_literal(right)} {closing}")
        options = []
        for index, tool in enumerate(rule.tools):
            before, after = syntax.around_json(tool.name)
            options.append(f"{_literal(before)} arguments{index} {_literal(after)}")
            schema = _closed(read_object(tool.parameters, "tools", self._max_depth))
            rules.append(f"arguments{index}: {_json(schema, exact=tool.strict)}")
        return [*rules, f"call: {' | '.join(options)}"]

    def _tag(self, text: str) -> str:
        [first, *rest] = self._tokenizer.encode_continuation(text)
        return f"<[{first}]>" if not rest and first in self._tokenizer.controls else _literal(text)

    def _llguidance_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._built is None:
                plain = _PlainText(self._tokenizer, self._token_bytes, self._end_tokens)
                self._built = LLTokenizer(TokenizerWrapper(plain), eos_token=sorted(self._end_tokens))
            return self._built


class _PlainText:
    """The tokenizer as llguidance wants it. Text that a grammar forces never becomes a control token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, token_bytes: list[bytes], end_tokens: frozenset[int]) -> None:
        self.tokens = token_bytes
        self.eos_token_id = min(end_tokens)
        self.special_token_ids = [token for token in tokenizer.controls | end_tokens if token < len(token_bytes)]
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_continuation(self._tokenizer.escape(text))


def _cause_in(error: str) -> str:
    """llguidance also quotes our own grammar and a place in it, which mean nothing to the caller."""
    if cause := re.search(r"^error: (.*)", error, re.MULTILINE):  # a regular expression's
        return f"invalid regular expression: {cause[1]}"
    return re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])[:300]


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes the arguments that it lists, though JSON Schema would allow more."""
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required)
    closing = {"additionalProperties": False} if listed and not _COMBINATORS & parameters.keys() else {}
    return {**closing, **parameters, "type": "object"}


def _json(schema: dict[str, Any], exact: bool) -> str:
    """Unless `exact`, keywords that cannot be enforced are passed over."""
    options = {**_LAYOUT, "lenient": not exact, "coerce_one_of": not exact}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise invalid("output_format", "is a regular expression that ends in half an escape")
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'  # "dw": digits and word characters are ASCII
