"""Reads the files that operators write."""

import io
from pathlib import Path

from vinotap_service.errors import StartupError, gist


def read_text(path: Path, flag: str, errors: str = "strict") -> str:
    try:
        return decode(path.read_bytes(), flag, errors)
    except OSError as error:
        raise StartupError(f"Cannot read {flag}: {gist(error)}; give a text file in UTF-8.") from None


def decode(data: bytes, source: str, errors: str = "strict") -> str:
    """As editors save it: with or without a byte order mark, and with either line end."""
    try:
        return io.TextIOWrapper(
            io.BytesIO(data), "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors
        ).read()
    except UnicodeError as error:
        raise StartupError(f"Cannot read {source}: {gist(error)}; give a text file in UTF-8.") from None
