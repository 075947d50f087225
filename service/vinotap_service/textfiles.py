"""Reads the files that operators write."""

from pathlib import Path

from vinotap_service.errors import StartupError, gist


def read_text(path: Path, flag: str) -> str:
    """As editors save it: with or without a byte order mark, and with either line end."""
    try:
        with path.open("rb") as file:
            is_wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text("utf-16" if is_wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read {flag}: {gist(error)}; give a text file in UTF-8.") from None
