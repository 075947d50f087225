"""How workers share a device. They are stand-ins here, on a clock that the test moves."""

import asyncio
import math
from collections import Counter

import pytest

from vinotap_service.engine.job import BULK
from vinotap_service.worker import turns
from vinotap_service.worker.turns import NOT_URGENT, Turns


class Worker:
    has_jobs = True

    def __init__(self, step=0.01, urgency=NOT_URGENT):
        self.step, self.urgency, self.grants = step, urgency, []

    def grant_turn(self, seconds):
        self.grants.append(seconds)


def shares(monkeypatch, *workers):
    """Of the time, with all of them always busy. A turn runs whole steps."""
    clock, spent = [0.0], Counter()
    monkeypatch.setattr(turns, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    async def run():
        device = Turns()
        for worker in workers:
            device.yielded(worker, has_work=True)
        while clock[0] < 60:
            [holder] = [worker for worker in workers if worker.grants]
            seconds = max(math.ceil(holder.grants[-1] / holder.step), 1) * holder.step
            holder.grants.clear()
            clock[0] += seconds
            spent[holder] += seconds
            device.yielded(holder, has_work=True)

    asyncio.run(run())
    return [spent[worker] / spent.total() for worker in workers]


def test_time_is_shared_equally_however_long_the_steps(monkeypatch):
    assert shares(monkeypatch, Worker(0.01), Worker(0.05), Worker(0.7)) == pytest.approx([1 / 3] * 3, abs=0.02)


@pytest.mark.parametrize(
    ("urgent", "other"), [((-1, math.inf), (0, 5.0)), ((0, 5.0), (0, 9.0)), ((0, 5.0), NOT_URGENT)]
)
def test_priority_and_then_the_earliest_deadline_get_most_of_it_but_not_all(monkeypatch, urgent, other):
    found = shares(monkeypatch, Worker(urgency=other), Worker(urgency=urgent))
    assert found == pytest.approx([1 / 6, 5 / 6], abs=0.02)


def test_bulk_work_gets_a_fifth(monkeypatch):
    assert shares(monkeypatch, Worker(0.05, urgency=(-BULK, math.inf)), Worker()) == pytest.approx([0.2, 0.8], abs=0.02)


def test_a_lone_worker_keeps_its_turn_and_one_that_never_yields_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(turns, "_OVERRUN_SECONDS", 0)

    async def run():
        device, frozen, other = Turns(), Worker(), Worker()
        device.yielded(frozen, has_work=True)
        device.yielded(other, has_work=True)
        assert (frozen.grants, other.grants) == ([math.inf, 0], [])
        assert (device.slowdown(other, NOT_URGENT), device.slowdown(other, (0, 1.0))) == (2, 1.2)
        await asyncio.sleep(0.01)
        assert other.grants == [math.inf]

    asyncio.run(run())


def test_a_step_that_overruns_is_charged_all_the_same(monkeypatch):
    monkeypatch.setattr(turns, "_OVERRUN_SECONDS", 0.05)

    async def run():
        device, slow, quick = Turns(), Worker(), Worker()
        for worker in (slow, quick):
            device.yielded(worker, has_work=True)
        await asyncio.sleep(0.06)
        slow.grants.clear()
        for worker in (slow, quick, quick, quick):
            device.yielded(worker, has_work=True)
        assert slow.grants == []

    asyncio.run(run())
