"""The shares of room and time that the gateway and the service give each tenant."""

import asyncio
import time

import pytest

from vinotap import fairness
from vinotap.fairness import Holding, Lane, Pace, Shares, checkpoint


def take_all(shares, tenant):
    return sum(Holding(shares, tenant).resize(1) for _ in range(100))


def test_each_tenant_leaves_as_much_as_it_takes():
    shares = Shares(16)
    assert [take_all(shares, tenant) for tenant in "abcdef"] == [8, 4, 2, 1, 1, 1]
    assert take_all(Shares(16), "") == 16


def test_a_holding_is_given_back():
    shares = Shares(16)
    with Holding(shares, "a") as lone:
        assert lone.resize(100)
        assert not lone.another().resize(1)
    assert take_all(shares, "a") == 8


def test_an_overdraft_takes_no_room_from_others_and_lasts_until_it_fits():
    shares = Shares(16)
    with Holding(shares, "a") as first:
        first.overdraw(8)
        (second := first.another()).overdraw(4)
        with first.another() as huge:
            huge.overdraw(100)
            assert (second.size, huge.size, first.settle()) == (4, 100, False)
            assert take_all(shares, "b") == 4
            assert Holding(shares, "b").settle()
        assert not first.settle()
    assert first.settle()
    assert take_all(shares, "a") == 2  # the overdraft now counts


def test_a_pace_allows_a_burst_and_bounds_its_debt(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    pace = Pace(rate=2, burst=2, longest_wait=1)
    assert [pace.spend(1) for _ in range(5)] == [0, 0, 0.5, 1, 1]
    monkeypatch.setattr(time, "monotonic", lambda: 100)
    assert pace.spend(2) == 0


def test_a_lane_rests_once_its_burst_is_spent(monkeypatch):
    monkeypatch.setattr(fairness, "_CORE_BURST_SECONDS", 0.01)
    monkeypatch.setattr(fairness, "_CORE_SHARE", 0.001)

    def spin():
        until = time.thread_time() + 0.2
        while time.thread_time() < until:
            checkpoint()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(Lane().run(spin), 1))
