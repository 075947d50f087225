"""API keys, and the tenants that they name."""

import hashlib
import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vinotap_service.errors import StartupError
from vinotap_service.textfiles import read_text

log = logging.getLogger(__name__)

_ENTRY = re.compile(r"(?:(?P<tenant>[\w.@-]{1,64}):)?(?P<key>[!-9;-~]{1,512})(?P<operator>[ \t]+operator)?", re.ASCII)
_REREAD_SECONDS = 1


class _Entry(NamedTuple):
    tenant: str
    key: str
    operator: bool


class Keys:
    """An entry is TENANT:KEY, or a KEY that is a tenant of its own, and may be followed by the word "operator".

    Changes to the file apply within a second.
    """

    def __init__(self, given: Sequence[str] = (), file: Path | None = None) -> None:
        self.required = bool(given or file)
        self._given = given
        self._file = file
        self._read_at = time.monotonic()
        self._complaint = ""
        self._entries = self._read()
        if self.required and not self._entries:
            raise StartupError("--api-key-file holds no key; write one TENANT:KEY on each line.")

    def tenant_of(self, authorization: str) -> str | None:
        """None if the header's value does not hold a valid key."""
        if not self.required:
            return ""
        return entry.tenant if (entry := self._find(authorization)) else None

    def is_operator(self, authorization: str) -> bool:
        """Whether the caller may load and unload models by hand."""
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
            self._read_at = time.monotonic()
            try:
                self._entries, self._complaint = self._read(), ""
            except StartupError as error:
                if self._complaint != str(error):
                    log.error("The keys stay as they were. %s", error)
                self._complaint = str(error)

    def _read(self) -> dict[str, _Entry]:
        """By the key's hash, so that the time of a lookup tells nothing about a key."""
        lines = read_text(self._file, "--api-key-file").splitlines() if self._file else []
        places = [("--api-key", entry) for entry in self._given]
        places += [(f"Line {number} of --api-key-file", line.strip()) for number, line in enumerate(lines, 1)]
        entries: dict[str, _Entry] = {}
        for place, text in places:
            if text and not (text.startswith("#") and place != "--api-key"):
                if not (entry := _ENTRY.fullmatch(text)):
                    raise StartupError(f"{place} must be TENANT:KEY or KEY, in ASCII with no spaces.")
                digest = _digest(entry["key"])
                tenant = entry["tenant"] or f"key/{digest[:32]}"
                known = entries.get(digest, _Entry(tenant, entry["key"], operator=False))
                if known.tenant != tenant:
                    raise StartupError(f"{place} gives a key that another tenant has.")
                entries[digest] = known._replace(operator=known.operator or bool(entry["operator"]))
        return entries


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
