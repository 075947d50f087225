"""Writes output formats and tool calls as llguidance grammars, which cross between processes as Lark text."""

import math
import threading
import time
from dataclasses import dataclass
from typing import Any, Literal, Self

import tokenizers
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from vinotap_service.chat.formats.base import ChatFormat
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.lark import literal, simple_json_rule
from vinotap_service.chat.jsontext import read_object
from vinotap_service.chat.schemas import narrowed, watched
from vinotap_service.chat.schemas.nodes import SchemaError
from vinotap_service.chat.schemas.probes import cause_in
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.engine import unique_items
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.resources import MIB

_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "unevaluatedProperties"}
_COMBINATORS |= {"if", "dependencies", "dependentRequired", "dependentSchemas"}
_CACHE_BYTES = 32 * MIB
# With the default limits, an answer fails half way where an object has a thousand optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000)
_QUICK_SECONDS = 0.02  # of CPU time to compile
_SLOW = "\n// slow\n"


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "choice"]
    value: str | tuple[str, ...]
    opening: tuple[str, ...] = ()  # tags that the model writes before any answer


@dataclass(frozen=True, slots=True)
class CallRule:
    syntax: ChatFormat
    tools: tuple[Tool, ...]
    required: bool
    several: bool


def regex_grammar(pattern: str) -> str:
    """The grammar of a regular expression. It is not compiled, and so not checked."""
    return f"start: output\noutput: {_regex(pattern)}"


def compile_seconds(prepare_timeout: float) -> float:
    """The CPU time to compile. It is short, since the worker compiles again, on a thread that nothing can stop."""
    return max(prepare_timeout / 40, 1.5)


def is_slow(grammar: str) -> bool:
    """Whether `GrammarCompiler.write` found it slow to compile."""
    return grammar.startswith(_SLOW, grammar.find("\n"))


class GrammarCompiler:
    """Thread-safe. Its first use is slow, because it indexes the vocabulary."""

    def __init__(
        self, tokenizer: Tokenizer, token_bytes: list[bytes], end_tokens: frozenset[int], max_depth: int
    ) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = token_bytes
        self._built: LLTokenizer | None = None
        self._end_tokens = end_tokens
        self._max_depth = max_depth
        self._lock = threading.Lock()
        self._cache: LRUCache[str, tuple[LLMatcher, int]] = LRUCache(_CACHE_BYTES, getsizeof=lambda entry: entry[1])

    @classmethod
    def from_definition(cls, definition: str, token_bytes: list[bytes], ends: frozenset[int], max_depth: int) -> Self:
        compiler = cls(Tokenizer(tokenizers.Tokenizer.from_str(definition)), token_bytes, ends, max_depth)
        compiler._llguidance_tokenizer()  # once for all the helpers that are forked with it
        return compiler

    def write(self, output: OutputFormat | None, calls: CallRule | None, most_seconds: float = math.inf) -> str:
        """The grammar's text, checked by compiling it. With both arguments, a reply is either calls or the output."""
        rules = {}
        if calls:
            rules["calls"] = self._call_rules(calls, free_text=not (output or calls.required))
        if output and not (calls and calls.required):
            rules["output"] = " ".join(["output:", *map(self._tag, output.opening), self._output_rule(output)])
        text = "\n".join([f"start: {' | '.join(rules)}", *rules.values()])
        self._llguidance_tokenizer()
        began = time.thread_time()
        self.matcher(text, keep=False)
        if (seconds := time.thread_time() - began) > most_seconds:
            why = f"it is too large, and takes over {most_seconds:g} s to compile (see --prepare-timeout)"
            raise _unenforceable(_field_of(text), why)
        return text.replace("\n", _SLOW, 1) if seconds > _QUICK_SECONDS else text

    def matcher(self, text: str, keep: bool = True) -> LLMatcher:
        """The result may be shared, so copy it before use. Without `keep`, the cache is neither read nor written."""
        if keep and (cached := self.cached(text)):
            return cached
        matcher = LLMatcher(
            self._llguidance_tokenizer(), LLMatcher.grammar_from_lark(text), log_level=0, limits=_LIMITS
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing can satisfy
        if matcher.is_error():
            raise _unenforceable(_field_of(text), cause_in(matcher.get_error()))
        if keep and (size := MIB + 50 * len(text)) <= _CACHE_BYTES:  # an estimate: llguidance does not tell
            with self._lock:
                self._cache[_unmarked(text)] = matcher, size
        return matcher

    def cached(self, text: str) -> LLMatcher | None:
        with self._lock:
            entry = self._cache.get(_unmarked(text))
        return entry[0] if entry else None

    def _call_rules(self, calls: CallRule, free_text: bool) -> str:
        schemas = []
        for tool in calls.tools:
            parameters = read_object(tool.parameters, "tools", self._max_depth)
            try:
                if tool.strict:  # checked here, where the tool's name is known, and whatever the format leaves out
                    _require_object(parameters)
                    narrowed(_closed(parameters))
            except SchemaError as error:
                raise _unenforceable("tools", f"in the parameters of {tool.name}, {error}") from None
            schemas.append((tool, _closed(parameters)))
        try:
            return calls.syntax.grammar(schemas, calls.several, free_text, self._tag)
        except SchemaError as error:
            raise _unenforceable("tools", error) from None

    def _output_rule(self, output: OutputFormat) -> str:
        if not isinstance(output.value, str):
            if not output.value:
                raise invalid("output_format", "has no choices")
            # As one terminal, the choices cost the parser one item and not one each.
            choices = " | ".join(literal(one) for one in dict.fromkeys(output.value) if one)
            return f"CHOICE{'?' * ('' in output.value)}\nCHOICE: {choices}" if choices else '""'
        if output.kind == "regex":
            return _regex(output.value)
        try:
            simple, places = watched(read_object(output.value, "output_format", self._max_depth))
        except SchemaError as error:
            raise _unenforceable("output_format", error) from None
        return simple_json_rule(simple) + unique_items.note(places, "".join(output.opening))

    def _tag(self, text: str) -> str:
        [first, *rest] = self._tokenizer.encode_continuation(text)
        return f"<[{first}]>" if not rest and first in self._tokenizer.controls else literal(text)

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


def _unmarked(grammar: str) -> str:
    """The same grammar may be found slow one time and quick the next."""
    return grammar.replace(_SLOW, "\n", 1) if is_slow(grammar) else grammar


def _field_of(grammar: str) -> str:
    return "output_format" if "output" in grammar.partition("\n")[0] else "tools"


def _unenforceable(field: str, why: object) -> RequestError:
    return RequestError(Reason.UNSUPPORTED, f"The grammar for {field} cannot be enforced: {why}.", field)


def _require_object(parameters: dict[str, Any]) -> None:
    if (types := parameters.get("type", "object")) != "object" and not (isinstance(types, list) and "object" in types):
        raise SchemaError('"type" at # must be "object"')


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """Forbids arguments that the tool does not list, which JSON Schema allows by default."""
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required)
    closing = {"additionalProperties": False} if listed and not _COMBINATORS & parameters.keys() else {}
    return {**closing, **parameters, "type": "object"}


def _regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise invalid("output_format", "is a regular expression that ends in half an escape")
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'  # "dw": digits and word characters are ASCII
