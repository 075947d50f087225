"""Time and memory to turn a document into a prompt, before the model runs."""

import io
import threading
import time
import uuid
from contextlib import suppress

import psutil
import pypdfium2

from tests.benchmarks.report import section, show
from tests.support.api import error_of
from tests.support.documents import encrypted, pdf, tiff, unpacking_to_gigabytes
from tests.support.models import PROSE, TEXT_MODEL, VISION_MODEL
from tests.support.servers import Server
from vinotap import document, user


def cases(count):
    written = pdf(*(PROSE[100 * page :][:3000] for page in range(count)))
    scans = [page.render(200 / 72, grayscale=True).to_pil() for page in pypdfium2.PdfDocument(written)]
    scans[0].save(scanned := io.BytesIO(), "PDF", save_all=True, append_images=scans[1:], resolution=200, quality=50)
    yield "text PDF, text model", TEXT_MODEL, written
    yield "text PDF, SmolVLM", VISION_MODEL, written
    yield "scanned PDF, SmolVLM", VISION_MODEL, scanned.getvalue()
    yield "fax TIFF, SmolVLM", VISION_MODEL, tiff(*(one.convert("1") for one in scans), compression="group4")


def measured(server, call, data, **options):
    """Seconds, and the most MB that all processes had above their start. No cache knows the file."""
    memory, over = [], threading.Event()

    def watch():
        while not (memory and over.wait(0.02)):
            with suppress(psutil.Error):
                memory.append(sum(process.memory_info().rss for process in server.processes()) / 1e6)

    messages = [user(document(data + b"\n%" + uuid.uuid4().hex.encode(), "low"))]
    (watcher := threading.Thread(target=watch)).start()
    time.sleep(0.1)
    start = time.perf_counter()
    call(messages, **options)
    seconds = time.perf_counter() - start
    over.set()
    watcher.join()
    return seconds, max(memory) - memory[0]


def ten_times(rounds):
    section("Documents: Tokenize at low detail")
    with Server(VISION_MODEL, TEXT_MODEL) as server:
        client = server.ready().client

        def report(label, call, data, **options):
            seconds, megabytes = zip(*(measured(server, call, data, **options) for _ in range(rounds)), strict=True)
            show(label, seconds, "s")
            show(f"{label}: memory", megabytes, "MB")

        def refused(messages):
            assert error_of(client.generate_unary, messages).reason != "INTERNAL"

        for model in VISION_MODEL, TEXT_MODEL:
            client.tokenize([user(document(pdf("Warm")))], model=model)
        for count in 10, 100:
            for label, model, data in cases(count):
                report(f"{label}, {count} pages, {len(data) / 1e6:.2g} MB", client.tokenize, data, model=model)
        report("refusing an encrypted PDF", refused, encrypted(pdf("Hi")))
        report("refusing 1,000 pages", refused, pdf(*"a" * 1000))
        report("refusing 100 pages for the context", refused, pdf(*[PROSE[:3000]] * 100))
        report("refusing a page that unpacks to 2.7 GB", refused, unpacking_to_gigabytes())
