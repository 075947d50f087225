"""Round robin between tenants, for the engines whose pieces of work all take about as long."""

from collections.abc import Iterable

from vinotap_service.engine.job import BaseJob


class TenantTurns:
    def __init__(self) -> None:
        self._last: dict[str, int] = {}  # the number of each tenant's latest turn
        self._count = 0

    def place(self, job: BaseJob) -> int:
        """Lower goes first, and a tenant that had no work goes before all."""
        return self._last.get(job.tenant, 0)

    def take(self, job: BaseJob, queued: Iterable[BaseJob]) -> None:
        self._count += 1
        self._last = {one.tenant: self.place(one) for one in queued} | {job.tenant: self._count}
