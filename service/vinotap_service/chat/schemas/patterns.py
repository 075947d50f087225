"""Respells JSON Schema's regular expressions, which are JavaScript's, as llguidance's, which are Rust's."""

import re
from collections.abc import Iterable

_ESCAPE = r"\\(?:[pP]\{[^{}]*\}|u\{\w+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"(?P<escape>{_ESCAPE})|\[(?P<negated>\^?)(?P<members>(?:\\.|\[:[a-z]+:\]|[^\]\\])*)\]"
    r"|(?P<group>\(\?P?<\w+>)|\{\d+(?:,\d*)?\}|(?P<sign>[{}\].])"
    r"|\[.*",  # a class that is never closed ends the search, which each later bracket would repeat
    re.DOTALL,
)
_CLASS = r"\\[dDwWsS]|\\[pP]\{[^{}]*\}|\[:[a-z]+:\]"
_MEMBER = re.compile(rf"({_CLASS})|({_ESCAPE}|.)(?:-(?!{_CLASS})({_ESCAPE}|.))?", re.DOTALL)
_ANY = r"[\s\S]"


def translate(pattern: str) -> str:
    """What has no equal in Rust, such as a look-ahead, is left as it is, for llguidance to refuse."""
    return _TOKEN.sub(_respell, pattern)


def of_length(least: int, most: int | None) -> str:
    return f"^{_ANY}{{{least},{'' if most is None else most}}}$"


def other_than(texts: Iterable[str]) -> str:
    """Matches every string but these."""
    texts = set(texts)
    following: dict[str, set[str]] = {text: set() for text in texts}
    for text in texts:
        for index, character in enumerate(text):
            following.setdefault(text[:index], set()).add(character)
    options = []
    for start, characters in sorted(following.items()):
        turn = f"[^{_literal(sorted(characters))}]" if characters else _ANY
        options.append(f"{_literal(start)}(?:{turn}{_ANY}*){'' if start in texts else '?'}")
    return f"^(?:{'|'.join(options)})$"


def _respell(token: re.Match[str]) -> str:
    if token["escape"]:
        return _character(token[0])
    if token["members"] == "":
        return _ANY if token["negated"] else r"[^\s\S]"
    if token["members"]:
        return f"[{token['negated']}{_MEMBER.sub(_member, token['members'])}]"
    if token["sign"]:
        return r"[^\n\r]" if token[0] == "." else _literal(token[0])
    return "(?:" if token["group"] else token[0]


def _member(match: re.Match[str]) -> str:
    ends = (r"\x08" if end == r"\b" else _character(end) for end in (match[2], match[3]) if end)
    return match[1] or "-".join(ends)


def _character(text: str) -> str:
    """JavaScript lets any sign be escaped, and takes `[`, `&&` or `--` in a class literally. Rust does neither."""
    if text == r"\0":
        return r"\x00"
    return text if len(text) > 2 or (text[-1].isascii() and text[-1].isalnum()) else _literal(text[-1])


def _literal(characters: Iterable[str]) -> str:
    return "".join(one if one.isascii() and one.isalnum() else f"\\x{{{ord(one):x}}}" for one in characters)
