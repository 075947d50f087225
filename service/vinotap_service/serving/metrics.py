"""The service's Prometheus metrics."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from vinotap_service.chat.reply.events import Timing
from vinotap_service.errors import Reason

disable_created_metrics()  # type: ignore[no-untyped-call]

_REQUEST_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


@dataclass(frozen=True, slots=True)
class Occupancy:
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    blocks_total: int = 0
    preemptions: int = 0


def resident_bytes() -> int:
    """With that of the children, since the fallback's worker holds the whole model."""
    total, service = 0, psutil.Process()
    for process in (service, *service.children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


class _Preemptions(Collector):
    """A counter whose value the engine keeps."""

    def __init__(self, occupancy: Callable[[], Occupancy]) -> None:
        self._occupancy = occupancy

    def collect(self) -> list[CounterMetricFamily]:
        meaning = "Sequences that gave up their blocks, to be recomputed."
        return [CounterMetricFamily("vinotap_preemptions", meaning, self._occupancy().preemptions)]


class Metrics:
    def __init__(self, occupancy: Callable[[], Occupancy]) -> None:
        self.registry = CollectorRegistry()
        self.recent: deque[Timing] = deque(maxlen=1000)
        self.queue_wait = self._histogram("queue_wait_seconds", "From entering the queue to the first step.")
        self.first_token = self._histogram("first_token_seconds", "From arrival to the first token.")
        self.per_token = self._histogram("per_token_seconds", "Between two tokens of a choice.", _TOKEN_SECONDS)
        self.total = self._histogram("request_seconds", "From arrival to the end of a finished reply.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.requests = self._counter("requests", "Calls received.", "method")
        self.cancellations = self._counter("cancellations", "Calls that the caller left.")
        self.timeouts = self._counter("timeouts", "Calls that passed their deadline or made no progress.")
        self._errors = self._counter("errors", "Calls that failed through a fault of the service.")
        self._refusals = self._counter("refusals", "Calls refused for bad input or lack of room.", "reason")
        self._refusals.labels("overloaded")  # so that its rate is known from the start
        self._gauge("requests_running", "Requests that hold a place in the batch.", lambda: occupancy().running)
        self._gauge("requests_waiting", "Admitted requests that hold no place.", lambda: occupancy().waiting)
        self._gauge("kv_blocks_used", "Cache blocks that live requests hold.", lambda: occupancy().blocks_used)
        self._gauge("kv_blocks_total", "All cache blocks.", lambda: occupancy().blocks_total)
        self._gauge("memory_bytes", "The service's resident memory.", resident_bytes)
        self.registry.register(_Preemptions(occupancy))

    def count_failure(self, reason: Reason) -> None:
        if reason is Reason.NO_PROGRESS:
            self.timeouts.inc()
        elif reason is Reason.INTERNAL:
            self._errors.inc()
        else:
            self._refusals.labels(reason.name.lower()).inc()

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _REQUEST_SECONDS) -> Histogram:
        return Histogram(f"vinotap_{name}", meaning, buckets=buckets, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"vinotap_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        Gauge(f"vinotap_{name}", meaning, registry=self.registry).set_function(read)
