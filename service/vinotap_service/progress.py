"""Shows the progress of long work: as a bar on a terminal, and otherwise as log records."""

import io
import logging
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from vinotap_service.logs import is_json

log = logging.getLogger(__name__)

_RECORD_SECONDS = 5.0


@contextmanager
def progress(label: str, total_bytes: int | None) -> Iterator[Any]:
    """Gives a tqdm bar to `update`, whose `total` may grow. With no total, only the time spent is shown."""
    drawn, done = sys.stderr.isatty() and not is_json(), threading.Event()
    hidden = {} if drawn else {"file": io.StringIO(), "mininterval": math.inf}
    layout = "{desc} [{elapsed}]" if total_bytes is None else None
    bar = tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, leave=False, bar_format=layout, **hidden)

    def record() -> None:
        facts = {} if total_bytes is None else {"bytes_done": bar.n, "bytes_total": bar.total}
        log.info("%s", label, extra={"facts": {**facts, "seconds": round(bar.format_dict["elapsed"])}})

    def tick() -> None:
        while not done.wait(1 if drawn else _RECORD_SECONDS):
            bar.refresh() if drawn else record()

    ticker = threading.Thread(target=tick, name="progress", daemon=True)
    ticker.start()
    with bar:
        try:
            yield bar
        finally:
            done.set()
            ticker.join()
    if bar.n and not drawn:
        record()
