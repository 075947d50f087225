"""The gateway's own metrics, and the service's in Prometheus' text format."""

from collections.abc import Iterator

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, disable_created_metrics, generate_latest
from prometheus_client.registry import Collector

from vinotap.v1.status_pb2 import MetricFamily

disable_created_metrics()  # type: ignore[no-untyped-call]


class HttpMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("vinotap_http_requests", "HTTP requests.", ("route", "status"), registry=registry)
        memory = Gauge("vinotap_gateway_memory_bytes", "The gateway's resident memory.", registry=registry)
        memory.set_function(lambda: psutil.Process().memory_info().rss)

    def render(self, by_replica: dict[str, list[MetricFamily] | None]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Relayed(by_replica))


class _Relayed(Collector):
    def __init__(self, by_replica: dict[str, list[MetricFamily] | None]) -> None:
        self._by_replica = by_replica

    def collect(self) -> Iterator[Metric]:
        up, merged = (
            Metric("vinotap_service_up", "Whether the service answered this scrape.", "gauge"),
            dict[str, Metric](),
        )
        for address, families in self._by_replica.items():
            origin = {"replica": address} if len(self._by_replica) > 1 else {}
            up.add_sample(up.name, origin, families is not None)
            for family in families or ():
                metric = merged.setdefault(family.name, Metric(family.name, family.help, family.type))
                for sample in family.samples:
                    metric.add_sample(sample.name, {**sample.labels, **origin}, sample.value)
        yield from (up, *merged.values())
