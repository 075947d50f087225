"""Questions about strings and numbers. llguidance answers them, so no regular expression is run by backtracking."""

import json
import re
from functools import lru_cache
from typing import Any

# llguidance's errors that speak of its own workings, and what they mean to a caller.
_CAUSES = {
    "lookarounds": r"\b is not supported, nor are ^ and $ in the middle of a regular expression",
    "circular references|stack level": 'a recursive schema is in both "properties" and "patternProperties"',
    "fuel|too (big|large|many)|limit": "it is too large or too complex",
}


def complaint(schema: dict[str, Any]) -> str:
    """Why llguidance cannot compile a schema. Empty if it can."""
    from llguidance import LLMatcher  # here, since helpers that only render templates import this file too

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: %json {json.dumps(schema)}")
    return cause_in(messages[0]) if failed else ""


def is_empty(schema: dict[str, Any]) -> bool:
    """True only if it is certain that no value fits."""
    return scalar_complaint(schema).startswith("Unsatisfiable")


def scalar_complaint(schema: dict[str, Any]) -> str:
    text = json.dumps(schema)
    return _remembered(text) if len(text) < 2000 else complaint(schema)


def matches(pattern: str, text: str) -> bool:
    return not is_empty({"type": "string", "pattern": pattern, "const": text})


def cause_in(error: str) -> str:
    """The cause in an llguidance error, without its quote of our grammar, which the caller never saw."""
    if found := re.search(r"^error: (.*)", error, re.MULTILINE):  # a regular expression's
        return f"invalid regular expression: {found[1]}"
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    plainer = (words for sign, words in _CAUSES.items() if re.search(sign, cause[:80]) and "Unsatisfiable" not in cause)
    return next(plainer, cause[:300])


@lru_cache(4096)
def _remembered(text: str) -> str:
    return complaint(json.loads(text))
