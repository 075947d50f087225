"""API keys, and the tenants that they name."""

import hashlib
import logging
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vinotap_service.errors import StartupError
from vinotap_service.textfiles import read_text

log = logging.getLogger(__name__)

_KEY = re.compile(r"(?:(?P<tenant>[\w.@-]{1,64}):)?(?P<key>[!-9;-~]{1,512})", re.ASCII)
_OPTION = re.compile(r"operator|(?:requests|tokens-per-minute)=[1-9][0-9]{0,14}")
_COMMENT = re.compile(r"(?:^|\s)#.*")  # a key may hold a #, so a comment follows a space
_REREAD_SECONDS = 1


class Quota(NamedTuple):
    """A tenant's limits. None is no limit of its own."""

    requests: int | None = None
    tokens_per_minute: int | None = None


class _Entry(NamedTuple):
    tenant: str
    key: str
    operator: bool
    quota: Quota


class Keys:
    """An entry is TENANT:KEY, or a KEY that is a tenant of its own, followed by any options.

    Changes to the file apply within a second. By then a bad line costs only itself, so that a typing error elsewhere
    cannot keep a revoked key valid.
    """

    def __init__(self, given: Sequence[str] = (), file: Path | None = None) -> None:
        self.required = bool(given or file)
        self._given = given
        self._file = file
        self._read_at = time.monotonic()
        self._problems: list[str] = []
        self._read()
        if self._problems:
            raise StartupError(self._problems[0])
        if self.required and not self._entries:
            raise StartupError("--api-key-file holds no key; write one TENANT:KEY on each line.")

    @property
    def quotas(self) -> dict[str, Quota]:
        """Of every tenant that has a key."""
        self._refresh()
        return self._quotas

    @property
    def problems(self) -> list[str]:
        """Why the file is not in force as it is written."""
        self._refresh()
        return self._problems

    def tenant_of(self, authorization: str) -> str | None:
        """None if the header's value does not hold a valid key."""
        if not self.required:
            return ""
        return entry.tenant if (entry := self._find(authorization)) else None

    def is_operator(self, authorization: str) -> bool:
        """Whether the caller may load and unload models by hand, and see every tenant's usage."""
        return not self.required or bool((entry := self._find(authorization)) and entry.operator)

    def any_key(self) -> str | None:
        self._refresh()
        return next((entry.key for entry in self._entries.values()), None)

    def _find(self, authorization: str) -> _Entry | None:
        self._refresh()
        scheme, _, key = authorization.strip().partition(" ")
        return self._entries.get(_digest(key.strip())) if scheme.lower() == "bearer" else None

    def _refresh(self) -> None:
        if self._file and time.monotonic() > self._read_at + _REREAD_SECONDS:
            self._read_at, known = time.monotonic(), self._problems
            try:
                self._read()
                outcome = "That key is not valid until the line is corrected."
            except StartupError as error:
                self._problems, outcome = [str(error)], "The keys stay as they were."
            for problem in self._problems if self._problems != known else ():
                log.error("%s %s", problem, outcome)

    def _read(self) -> None:
        entries: dict[str, _Entry] = {}  # by the key's hash, so that the time of a lookup tells nothing about a key
        quotas: dict[str, Quota] = {}
        problems, disputed = list[str](), set[str]()
        for place, text in self._texts():
            try:
                entry = _parse(text)
            except ValueError as error:
                problems.append(f"{place} {error}.")
                continue
            known = entries.setdefault(digest := _digest(entry.key), entry)
            if known.tenant != entry.tenant:
                problems.append(f"{place} gives a key that another tenant has.")
                disputed.add(digest)
            entries[digest] = known._replace(operator=known.operator or entry.operator)
            pairs = zip(quotas.get(entry.tenant, Quota()), entry.quota, strict=True)
            quotas[entry.tenant] = Quota(*(min(filter(None, pair), default=None) for pair in pairs))
        self._entries = {digest: entry for digest, entry in entries.items() if digest not in disputed}
        self._quotas, self._problems = quotas, problems

    def _texts(self) -> Iterator[tuple[str, str]]:
        """Each entry with its place."""
        yield from (("--api-key", entry) for entry in self._given if entry)
        # Keys are ASCII, so a comment in any encoding can be passed over.
        lines = read_text(self._file, "--api-key-file", errors="replace").split("\n") if self._file else []
        for number, line in enumerate(lines, 1):
            if text := _COMMENT.sub("", line).strip():
                yield f"Line {number} of --api-key-file", text


def _parse(text: str) -> _Entry:
    """Its errors never quote the text, which may be a key."""
    first, *options = text.split() or [""]
    if not ((found := _KEY.fullmatch(first)) and all(map(_OPTION.fullmatch, options))):
        allowed = "operator, requests=COUNT and tokens-per-minute=COUNT"
        raise ValueError(f"must be TENANT:KEY or KEY, in ASCII with no spaces; only {allowed} may follow")
    numbers = {name: int(value) for name, _, value in (one.partition("=") for one in options) if value}
    tenant = found["tenant"] or f"key/{_digest(found['key'])[:32]}"
    quota = Quota(numbers.get("requests"), numbers.get("tokens-per-minute"))
    return _Entry(tenant, found["key"], "operator" in options, quota)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
