"""Parsers for the values of flags. Each raises ValueError with what it expected."""

import ipaddress
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Number = TypeVar("Number", int, float)


def number(kind: type[Number], low: float = -math.inf, high: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
        raise ValueError(f"{'a whole number' if kind is int else 'a number'}{bounds}")

    return parse


count = number(int, 1)
port = number(int, 1, 65535)
seconds = number(float, 0.001)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def boolean(text: str) -> bool:
    return one_of("true", "false", "yes", "no", "1", "0")(text) in ("true", "yes", "1")


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def words(text: str) -> tuple[str, ...]:
    if not (found := tuple(word for part in text.split(",") if (word := part.strip()))):
        raise ValueError("a value")
    return found


def budgets(text: str) -> tuple[int, ...]:
    if len(words(text)) != 3 or not all(word.isascii() and word.isdigit() for word in words(text)):
        raise ValueError("three whole numbers, such as 512,2048,8192")
    return tuple(map(int, words(text)))


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(\.\d+)?", text, re.IGNORECASE):
        raise ValueError("auto, CPU, GPU or GPU.N")
    return "auto" if text.lower() == "auto" else text.upper()


def targets(text: str) -> tuple[str, ...]:
    if any("://" in one and not one.startswith(("dns:", "unix:")) for one in words(text)):
        raise ValueError("HOST:PORT, or several separated by commas")
    return words(text)


def ranks(text: str) -> tuple[int, ...]:
    """Highest first, and without 16, which is always loaded."""
    return tuple(sorted(set(map(number(int, 1, 16), words(text))) - {16}, reverse=True))


def duration(text: str) -> float:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    try:
        return seconds(text[:-1]) * units[text[-1]] if text[-1] in units else seconds(text)
    except ValueError:
        raise ValueError("a number of seconds, or a time such as 90m, 12h or 7d") from None


def store_url(text: str) -> str:
    if not re.match(r"(redis|valkey)s?://|unix://", text):
        raise ValueError("a URL such as redis://host:6379/0")
    return re.sub("^valkey", "redis", text)


def web_url(text: str) -> str:
    if not re.match(r"https?://[^/\s]", text):
        raise ValueError("a URL such as http://collector:4318")
    return text.rstrip("/")


def origins(text: str) -> tuple[str, ...]:
    listed = tuple(origin.rstrip("/").lower() for origin in words(text))
    if not all(re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+", origin) for origin in listed):
        raise ValueError("an origin such as https://app.example.com, or * or null")
    return listed


def hosts(text: str) -> tuple[str, ...]:
    for host in words(text):
        if not re.fullmatch(r"\*|[\w.-]+", host, re.ASCII):
            try:
                ipaddress.ip_network(host.strip("[]"), strict=False)
            except ValueError:
                raise ValueError("a host name, an address, a network such as 10.0.0.0/8, or *, with no port") from None
    return words(text)


def properties(text: str) -> dict[str, str]:
    try:
        pairs = json.loads(text).items() if text.lstrip()[:1] == "{" else [pair.split("=", 1) for pair in words(text)]
        return {key.strip(): _property(value) for key, value in pairs}
    except ValueError:
        raise ValueError("KEY=VALUE pairs separated by commas, or a JSON object") from None


def _property(value: object) -> str:
    return ("YES" if value else "NO") if isinstance(value, bool) else str(value).strip()
