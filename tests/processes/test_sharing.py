"""Tenants at real helper processes and threads. The object that helpers keep is the `builtins` module."""

import asyncio
import importlib
import os
import sys
import threading
import time
from functools import partial
from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.servers import is_gone, wait_for
from vinotap_service.errors import Reason, RequestError
from vinotap_service.processes import threads
from vinotap_service.processes.helpers import LOW_PRIORITY, Helpers, Remote
from vinotap_service.processes.places import TENANT, Places
from vinotap_service.processes.threads import on_thread
from vinotap_service.resources import MIB

BUILD = partial(importlib.import_module, "builtins")
PID = methodcaller("eval", "__import__('os').getpid()")
ENDLESS = methodcaller("eval", "__import__('re').match('(a*)*b', 'a' * 99)")  # it holds the GIL


def as_tenant(tenant, function, *arguments):
    async def call():
        TENANT.set(tenant)
        return await function(*arguments)

    return asyncio.create_task(call())


async def until(condition):
    return await asyncio.to_thread(wait_for, condition, 30)


def with_helpers(test):
    async def run():
        helpers = Helpers.in_processes(timeout=60)
        remote = Remote(helpers.grammars, BUILD, memory=64 * MIB)
        try:
            await asyncio.wait_for(test(helpers, remote), 50)
        finally:
            remote.close()
            await asyncio.sleep(0.5)

    return lambda: asyncio.run(run())


def test_tenants_take_turns_and_the_last_place_is_for_one_with_none():
    async def run():
        places, order = Places(size=3, each=2), []

        async def take(tenant):
            await places.take(tenant)
            order.append(tenant)

        async def settled():
            await asyncio.sleep(0.01)
            return "".join(order)

        takers = [asyncio.create_task(take(tenant)) for tenant in "aaaabbcd"]
        assert await settled() == "aab"
        takers[6].cancel()
        places.give_back("a")
        assert await settled() == "aabd"
        places.give_back("d")
        assert await settled() == "aabd"
        places.give_back("a")
        assert await settled() == "aabda"
        places.give_back("b")
        assert await settled() == "aabdab"

    asyncio.run(run())


@with_helpers
async def test_endless_jobs_run_at_low_priority_hold_up_no_other_tenant_and_end_with_their_callers(helpers, remote):
    server, own = psutil.Process(await remote.call(PID)).parent(), os.nice(0)
    jobs = [as_tenant("flood", remote.call, ENDLESS) for _ in range(8)]
    await until(lambda: [one.nice() for one in server.children()] == [LOW_PRIORITY] * 2)
    busy = server.children()
    if Path("/proc/self/autogroup").exists():
        groups = [Path(f"/proc/{one.pid}/autogroup") for one in busy]
        await until(lambda: all(group.read_text().split()[-1] == str(LOW_PRIORITY) for group in groups))
    assert await as_tenant("other", remote.call, methodcaller("eval", "__import__('os').nice(0)")) == own
    assert not any(job.done() for job in jobs)
    for job in jobs:
        job.cancel()
    await until(lambda: all(map(is_gone, busy)) and len(server.children()) == 1)
    assert (psutil.Process(await remote.call(PID)).parent(), server.nice()) == (server, own)  # nothing is built again


@with_helpers
async def test_a_job_has_bounded_memory(helpers, remote):
    assert await remote.call(methodcaller("eval", f"len(bytearray({32 * MIB}))")) == 32 * MIB
    with pytest.raises(RequestError, match="Compiling the grammar needs more than the 64 MiB") as caught:
        await remote.call(methodcaller("eval", f"len(bytearray({128 * MIB}))"))
    assert caught.value.reason is Reason.LIMIT_EXCEEDED
    assert await remote.call(PID)


@with_helpers
async def test_a_busy_helper_ends_with_the_fork_server_and_both_are_replaced(helpers, remote):
    helper = psutil.Process(await remote.call(PID))
    job = asyncio.create_task(remote.call(ENDLESS))
    await until(lambda: helper.nice() == LOW_PRIORITY)
    helper.parent().kill()
    await until(lambda: is_gone(helper))
    job.cancel()
    assert await remote.call(PID) != helper.pid
    assert not helpers.failure


@with_helpers
async def test_helpers_that_cannot_start_are_reported_and_recover_by_themselves(helpers, remote):
    changes = []
    helpers.watch(lambda: changes.append(helpers.failure))
    for python in ("/absent/python", "/bin/false"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "executable", python)
            with pytest.raises(RequestError, match="cannot be started") as caught:
                await remote.call(PID)
            assert (caught.value.reason, bool(helpers.failure)) == (Reason.OVERLOADED, True)
        await until(lambda: not helpers.failure)
    assert changes == ["Helper processes cannot be started.", ""] * 2
    assert await remote.call(PID)


def test_a_tenant_that_keeps_threads_busy_rests_only_while_another_is_served(monkeypatch):
    clock, rests = iter(range(0, 1000, 10)), []  # each job seems to take ten seconds of CPU time
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=time.monotonic, thread_time=lambda: next(clock)))

    async def rest(seconds):
        rests.append(TENANT.get())

    async def run():
        monkeypatch.setattr(asyncio, "sleep", rest)
        for tenant in "flood", "flood", "other", "flood":
            await as_tenant(tenant, on_thread, str)

    asyncio.run(run())
    assert rests == ["flood"]


@pytest.mark.parametrize(("tenants", "most"), [([], 6), (["other"], 2)])
def test_a_tenant_cannot_fill_the_threads_even_by_leaving(tenants, most):
    async def run():
        free, began = threading.Event(), []
        for tenant in tenants:
            await as_tenant(tenant, on_thread, str)
        try:
            for _ in range(12):
                job = as_tenant("flood", on_thread, lambda: began.append(free.wait(30)))
                await asyncio.sleep(0.01)
                job.cancel()
            assert await asyncio.wait_for(as_tenant("other", on_thread, len, began), 20) == 0
        finally:
            free.set()
        assert await as_tenant("flood", on_thread, str) == ""
        await until(lambda: len(began) == most)

    asyncio.run(run())
