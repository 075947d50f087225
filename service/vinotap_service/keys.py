"""API keys, and the tenants that they name."""

import hashlib
import logging
import re
import time
from collections.abc import Sequence
from pathlib import Path

from vinotap_service.errors import StartupError
from vinotap_service.textfiles import read_text

log = logging.getLogger(__name__)

_ENTRY = re.compile(r"(?:(?P<tenant>[\w.@-]{1,64}):)?(?P<key>[!-9;-~]{1,512})", re.ASCII)
_REREAD_SECONDS = 1


class Keys:
    """An entry is TENANT:KEY, or a KEY that is a tenant of its own. Changes to the file apply within a second."""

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
        self._refresh()
        scheme, _, key = authorization.strip().partition(" ")
        entry = self._entries.get(_digest(key.strip())) if scheme.lower() == "bearer" else None
        return entry[0] if entry else None

    def any_key(self) -> str | None:
        self._refresh()
        return next((key for _, key in self._entries.values()), None)

    def _refresh(self) -> None:
        if self._file and time.monotonic() > self._read_at + _REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._entries, self._complaint = self._read(), ""
            except StartupError as error:
                if self._complaint != str(error):
                    log.error("The keys stay as they were. %s", error)
                self._complaint = str(error)

    def _read(self) -> dict[str, tuple[str, str]]:
        """By the key's hash, so that the time of a lookup tells nothing about a key."""
        lines = read_text(self._file, "--api-key-file").splitlines() if self._file else []
        places = [("--api-key", entry) for entry in self._given]
        places += [(f"Line {number} of --api-key-file", line.strip()) for number, line in enumerate(lines, 1)]
        entries: dict[str, tuple[str, str]] = {}
        for place, text in places:
            if text and not (text.startswith("#") and place != "--api-key"):
                if not (entry := _ENTRY.fullmatch(text)):
                    raise StartupError(f"{place} must be TENANT:KEY or KEY, in ASCII with no spaces.")
                digest = _digest(entry["key"])
                tenant = entry["tenant"] or f"key/{digest[:32]}"
                if entries.setdefault(digest, (tenant, entry["key"]))[0] != tenant:
                    raise StartupError(f"{place} gives a key that another tenant has.")
        return entries


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
