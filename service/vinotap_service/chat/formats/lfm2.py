"""LFM2's format for tool calls."""

import ast
import json
import re
import warnings
from typing import Any

from vinotap_service.chat.formats.base import Clues
from vinotap_service.chat.formats.blocks import BlockFormat
from vinotap_service.chat.formats.calls import Call, UnfinishedError, read_json_calls

# Tools and their arguments may have names that Python would refuse, such as `get-time` and `from`. So each name is
# quoted first, which turns `[f(a=1)]` into `[("f", {"a": 1})]`.
_PYTHONIC = re.compile(
    r"""(?P<string>"{3}.*?"{3}|'{3}.*?'{3}|"(?:[^"\\]|\\.)*"|'(?:[^\\]|\\.)*?'(?=\s*[,:)\]}]))
      | (?<![\w.$-])(?P<name>[\w.$-]+)\s*(?P<sign>[(=])
      | \b(?P<constant>true|false|null)\b
      | (?P<parenthesis>[()])
      | (?P<unfinished>["'])""",
    re.DOTALL | re.VERBOSE,
)
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


class Lfm2Format(BlockFormat):
    """`<|tool_call_start|>[name(key="text"), other()]<|tool_call_end|>`, or a JSON list in the same place."""

    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"
    padding = ("[", "]")
    separator = ", "

    def recognises(self, clues: Clues) -> bool:
        # Some of LFM2's templates never mention the tags that the model writes.
        return self.opening in clues.source or clues.is_token(self.opening)

    def bodies(self, calls: list[Call]) -> list[str]:
        return [", ".join(f"{name}({_keywords(arguments)})" for name, arguments in calls).join(self.padding)]

    def read(self, body: str) -> list[Call]:
        if body.lstrip("[ \n").startswith("{"):
            return read_json_calls(body)
        match _read_python(body.strip()):
            case [str(name), dict(arguments)]:
                return [(name, arguments)]
            case [_, *_] as calls if all(map(_is_call, calls)):
                return list(calls)
        raise ValueError("a list of calls was expected")


def _keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)}"
        for key, value in arguments.items()
    )


def _is_call(value: Any) -> bool:
    return isinstance(value, tuple) and list(map(type, value)) == [str, dict]


def _read_python(text: str) -> Any:
    """Reads literals only; nothing is run."""
    closers: list[str] = []

    def as_literal(match: re.Match[str]) -> str:
        if match["string"]:
            return _as_valid_string(match[0].replace("\n", "\\n"))
        if match["unfinished"]:
            raise UnfinishedError
        if match["sign"] == "=":
            return f"{match['name']!r}:"
        if match[0].endswith("("):
            closers.append("})" if match["name"] else ")")
            return f"({match['name']!r}, {{" if match["name"] else "("
        return _CONSTANTS.get(match[0]) or (closers.pop() if closers else ")")

    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as \d
            return ast.literal_eval(_PYTHONIC.sub(as_literal, text))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("not a list of calls") from error


def _as_valid_string(quoted: str) -> str:
    """LFM2's templates escape nothing, so the model may write 'it's' or "C:\\Users". Read those literally."""
    try:
        ast.literal_eval(quoted)
    except SyntaxError:
        return repr(quoted[1:-1])
    return quoted
