"""The format of Qwen3-Coder and Qwen3.5, in which only a parameter's schema tells the string "1" from the number."""

import json
from collections.abc import Sequence
from typing import Any

from vinotap_service.chat.formats.base import Clues, Rewrite, Schemas
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.formats.json_calls import read_arguments
from vinotap_service.chat.formats.lark import json_rule, literal
from vinotap_service.chat.formats.parameters import ANNOTATIONS, DEFINITIONS, alternatives, properties_of, types_of
from vinotap_service.chat.formats.scanner import NoCallError, Reading, Scanner
from vinotap_service.chat.formats.values import ValueReader, escaped

_FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
_AFTER_VALUE = f"\n{_END_PARAMETER}\n"
# Models sometimes leave a parameter's closing tag out.
_VALUE_ENDS = f"\n{_END_PARAMETER}", _END_PARAMETER, f"\n{_PARAMETER}", f"\n{_END_FUNCTION}"
_RAW_VALUE = (
    f"RAW_VALUE: (/(?s:.*)/ & ~(/(?s:.*)/ ({' | '.join(map(literal, _VALUE_ENDS))}) /(?s:.*)/)) {literal(_AFTER_VALUE)}"
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *ANNOTATIONS}


class QwenXmlFormat(BlockFormat):
    """`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`, each on its own line."""

    opening, closing = "<tool_call>", "</tool_call>"
    prompt_tags = ("<tool_response>", "</tool_response>")
    padding = ("\n", "\n")
    between_blocks = "\n"
    ends_thought = True

    def recognises(self, clues: Clues) -> bool:
        return f"{self.opening}\n{_FUNCTION}" in clues.sample

    def openings(self, answering: bool) -> tuple[str, ...]:
        return self.opening, _FUNCTION  # Qwen3-Coder often leaves the first tag out

    def read(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        if not (yield from scan.sees(self.opening, *(f"{_FUNCTION}{tool.name}>" for tool in tools))):
            scan.give((yield from scan.take(_FUNCTION)))
            return
        yield from super().read(scan, tools)

    def read_block(self, scan: Scanner, tools: Sequence[Tool]) -> Reading[None]:
        while True:  # until no function follows
            yield from scan.expect(_FUNCTION)
            name = yield from scan.take_name()
            yield from scan.expect(">")
            yield from scan.take_run()
            if (yield from scan.sees("{")):
                yield from read_arguments(scan, name, _END_FUNCTION)
            else:
                yield from self._read_parameters(scan, next((one for one in tools if one.name == name), Tool(name)))
            yield from scan.take_run()
            yield from scan.take(_END_FUNCTION)
            scan.settled = scan.at

    def _read_parameters(self, scan: Scanner, tool: Tool) -> Reading[None]:
        root, separator = json.loads(tool.parameters or "{}"), ""
        scan.begin_call(tool.name)
        scan.give("{")
        while (yield from scan.take(_PARAMETER)):
            key = yield from scan.take_until(">")
            yield from scan.expect(">")
            yield from scan.take("\n")
            scan.give(f'{separator}"{escaped(key)}": ')
            yield from _read_value(scan, alternatives(properties_of(root).get(key), root), tool.strict)
            yield from scan.take_until(_PARAMETER, _END_FUNCTION, self.closing)
            separator = ", "
        scan.give("}")
        scan.end_call()

    def around_json(self, name: str) -> tuple[str, str]:
        return f"{name}>\n", f"\n{_END_FUNCTION}"  # `any_call` supplies the tag before the name

    def write_call(self, name: str, arguments: dict[str, Any], escape: Rewrite) -> str:
        lines = (f"{_PARAMETER}{key}>\n{_as_text(value)}{_AFTER_VALUE}" for key, value in arguments.items())
        return escape(f"{_FUNCTION}{name}>\n{''.join(lines)}{_END_FUNCTION}")

    def call_rule(self, tool: Tool, schema: dict[str, Any], tag: Rewrite) -> str:
        if not _is_list_of_parameters(schema):
            return super().call_rule(tool, schema, tag)
        shared, parts = {key: schema[key] for key in (*DEFINITIONS, "$schema") if key in schema}, []
        for key, own in properties_of(schema).items():
            options = alternatives(own, schema)
            if not _is_raw(options, tool.strict):
                value = f"{json_rule({**shared, **own}, exact=tool.strict)} {literal(_AFTER_VALUE)}"
            elif listed := _listed(options):
                value = " | ".join(literal(_as_text(one) + _AFTER_VALUE) for one in listed)
            else:
                value = "RAW_VALUE"
            head, optional = literal(f"{_PARAMETER}{key}>\n"), "" if key in schema.get("required", ()) else "?"
            parts.append(f"({head} ({value})){optional}")
        return " ".join([literal(self.around_json(tool.name)[0]), *parts, literal(_END_FUNCTION)])

    def any_call(self, schemas: Schemas, tag: Rewrite) -> str:
        named = " | ".join(self.call_rule(tool, schema, tag) for tool, schema in schemas)
        return f"call: {literal(_FUNCTION)} named\nnamed: {named}\n{_RAW_VALUE}"

    def grammar(self, schemas: Schemas, several: bool, free_text: bool, tag: Rewrite) -> str:
        rules = super().grammar(schemas, several, free_text, tag)
        if not free_text:
            return rules
        # A call without its first tag is read as a call, so it must not pass as text.
        more = f' ("\\n" {tag(self.opening)} block)*' if several else ""
        bare = f'calls: bare named ("\\n" {tag(self.closing)}{more})? | '
        return f"{rules.replace('calls: ', bare, 1)}\nbare[lazy]: TEXT {literal(_FUNCTION)}"


def _read_value(scan: Scanner, options: list[dict[str, Any]], strict: bool) -> Reading[None]:
    types = types_of(options)
    is_no_string = bool(types) and "string" not in types
    nulls = [word + end for word in ("null", "None") for end in _VALUE_ENDS[:2] if "null" in types]
    if (yield from scan.take(*nulls)):
        scan.give("null")
    elif _is_raw(options, strict):
        scan.give('"')
        while character := (yield from scan.take_unless(*_VALUE_ENDS)):
            scan.give(escaped(character))
        if not (yield from scan.peek()):
            raise NoCallError
        scan.give('"')
    elif strict or (is_no_string and (yield from scan.sees("{", "["))):
        yield from ValueReader(scan, scan.give, _END_PARAMETER).value()
    else:
        text = yield from scan.take_until(*_VALUE_ENDS)
        scan.give(_json_or_string(_PYTHON_WORDS.get(text.strip(), text) if is_no_string else text))


def _json_or_string(text: str) -> str:
    try:
        return json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
    except (ValueError, RecursionError):
        return f'"{escaped(text)}"'


def _is_raw(options: list[dict[str, Any]], strict: bool) -> bool:
    """Whether a value is a string without quotes. One that a strict tool constrains is JSON, to be enforced."""
    is_plain = all(one.keys() <= {"type", "enum", "const", *ANNOTATIONS} for one in options)
    return types_of(options) - {"null"} == {"string"} and (is_plain or not strict)


def _listed(options: list[dict[str, Any]]) -> list[Any]:
    """All the values that are allowed, or none if there is no end of them."""
    values = []
    for one in options:
        listed = [None] if one.get("type") == "null" else [one["const"]] if "const" in one else one.get("enum")
        if not isinstance(listed, list):
            return []
        values += [value for value in listed if isinstance(value, str) or ("null" in types_of([one]) and value is None)]
    return values


def _is_list_of_parameters(schema: dict[str, Any]) -> bool:
    """False if parameters depend on each other or have free names. Such arguments are written as one JSON object."""
    text, properties = json.dumps(schema), properties_of(schema)
    stands_alone = text.count('"$ref": "') == sum(text.count(f'"$ref": "#/{key}/') for key in DEFINITIONS)
    is_closed = schema.keys() <= _PLAIN_OBJECT and schema.get("additionalProperties") is False
    are_plain = all(isinstance(own, dict) and ">" not in key for key, own in properties.items())
    required = schema.get("required", [])
    are_listed = isinstance(required, list) and set(map(str, required)) <= properties.keys()
    return stands_alone and is_closed and are_plain and are_listed


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
