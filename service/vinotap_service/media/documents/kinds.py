"""Tells files that have pages by their content."""

_SLACK = 1024  # bytes that viewers accept before a PDF's header


def is_pdf(data: bytes) -> bool:
    before, header, _ = data[:_SLACK].partition(b"%PDF-")
    # Without its last line, a file with other bytes before the header is a text that mentions it.
    return bool(header) and (not before.strip() or b"%%EOF" in data[-_SLACK:])


def is_tiff(data: bytes) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
