"""Documents on a real server, where helper processes read them."""

import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from pypdf.generic import RectangleObject

from tests.support.api import error_of
from tests.support.documents import (
    encrypted,
    pdf,
    pdf_without_pages,
    rewritten,
    scan,
    unpacking_to_gigabytes,
    with_content,
)
from tests.support.pictures import NUMBER_QUESTION
from tests.support.servers import run_vinotap, wait_for
from vinotap import document, user

NOTE = pdf("The name of the ship is Marlin.")


def reads_a_note(server):
    word = uuid.uuid4().hex  # which no cache has
    return word in server.client.detokenize(server.client.tokenize([user(document(pdf(word), "low"))]))


def of_readers(server, measure):
    """A figure for each process that reads PDFs. One may end at any time."""
    figures = []
    for process in server.processes():
        with suppress(psutil.Error, OSError):
            figures += [measure(process)] if "pdfium" in Path(f"/proc/{process.pid}/maps").read_text() else []
    return figures


@pytest.mark.parametrize(
    ("make", "reason", "words"),
    [
        (lambda: encrypted(NOTE), "INVALID_DOCUMENT", "encrypted"),
        (lambda: NOTE[:-200], "INVALID_DOCUMENT", "cut off"),
        (lambda: b"", "INVALID_DOCUMENT", "empty"),
        (pdf_without_pages, "INVALID_DOCUMENT", "no pages"),
        (unpacking_to_gigabytes, "INVALID_DOCUMENT", "1024 MiB of memory"),
        (lambda: pdf(*"a" * 101), "LIMIT_EXCEEDED", "--max-pages"),
        (lambda: pdf(*"a" * 100), "CONTEXT_LENGTH_EXCEEDED", "context"),
    ],
)
def test_a_bad_pdf_is_refused_and_the_next_is_read(vision_server, make, reason, words):
    error = error_of(vision_server.client.generate_unary, [user(document(make()))])
    assert (error.reason, words in error.message) == (reason, True)
    assert error.field == ("messages" if words == "context" else "messages[0].content[0]")
    assert reads_a_note(vision_server)


def test_a_page_of_enormous_size_is_read(vision_server):
    def enlarge(writer):
        writer.pages[0].mediabox = RectangleObject((0, 0, 1e6, 1e6))

    tokens = vision_server.client.tokenize([user(document(rewritten(NOTE, enlarge)))])
    assert "Marlin" in vision_server.client.detokenize(tokens)
    assert max(of_readers(vision_server, lambda process: process.memory_info().rss)) < 300e6


@pytest.mark.parametrize("way", ["timeout", "budget"])
def test_rendering_stops_when_the_time_is_up(vision_server, way):
    words = b"BT /F1 12 Tf 72 720 Td (Slow) Tj ET\n"
    slow = with_content(zlib.compress(words + b"0 0 m 595 1 l 594 842 l f\n" * 200_000))  # minutes of drawing
    options = {"timeout": 3} if way == "timeout" else {"budget": {"deadline_ms": 3000}}
    # A chat that is too long has its file read and cached, but not rendered. So the time below goes to rendering.
    too_long = error_of(vision_server.client.generate_unary, [user(document(slow), "a " * 9000)])
    assert too_long.reason == "CONTEXT_LENGTH_EXCEEDED"
    error = error_of(vision_server.client.generate_unary, [user(document(slow))], **options)
    assert way == "timeout" or "its pages to be rendered" in error.message
    wait_for(lambda: max(of_readers(vision_server, lambda process: process.cpu_percent(0.3))) == 0, 10)
    assert reads_a_note(vision_server)


def test_the_chat_command_takes_a_file(vision_server, tmp_path):
    (path := tmp_path / "scan.pdf").write_bytes(rewritten(pdf(scan(582)), lambda to: to.add_attachment("a.xml", b"a")))
    flags = ["--target", vision_server.target, "--temperature", 0, "--max-tokens", 24, "--detail", "low"]
    result = run_vinotap("chat", *flags, "--file", path, NUMBER_QUESTION)
    assert "582" in result.stdout
    assert "files attached" in result.stderr
    assert "582" in run_vinotap("chat", *flags, stdin=f"/file {path}\n{NUMBER_QUESTION}\n").stdout
