"""The gateway's own metrics, and the service's in Prometheus' text format."""

from types import SimpleNamespace

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, disable_created_metrics, generate_latest

from vinotap.v1.status_pb2 import MetricFamily

disable_created_metrics()  # type: ignore[no-untyped-call]


class HttpMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("vinotap_http_requests", "HTTP requests.", ("route", "status"), registry=registry)
        memory = Gauge("vinotap_gateway_memory_bytes", "The gateway's resident memory.", registry=registry)
        memory.set_function(lambda: psutil.Process().memory_info().rss)

    def render(self, by_replica: dict[str, list[MetricFamily] | None]) -> bytes:
        """`by_replica` has None for a replica that did not answer."""
        up = Metric("vinotap_service_up", "Whether the service answered this scrape.", "gauge")
        merged = {up.name: up}
        for address, families in by_replica.items():
            origin = {"replica": address} if len(by_replica) > 1 else {}
            up.add_sample(up.name, origin, families is not None)
            for family in families or ():
                metric = merged.setdefault(family.name, Metric(family.name, family.help, family.type))
                for sample in family.samples:
                    metric.add_sample(sample.name, {**sample.labels, **origin}, sample.value)
        return generate_latest(self._registry) + generate_latest(SimpleNamespace(collect=merged.values))
