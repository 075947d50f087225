"""Real helper processes. The object that they keep is the `os` module, and the endless work a regular expression."""

import asyncio
import importlib
import re
from contextlib import closing
from functools import partial
from operator import methodcaller

import psutil
import pytest

from tests.support.servers import is_gone, wait_for
from tests.support.speech import silence, sound_file
from vinotap_service.errors import Reason, RequestError
from vinotap_service.processes import helpers
from vinotap_service.processes.forkserver import ForkServer
from vinotap_service.processes.helpers import HelperPool, Remote
from vinotap_service.tasks.transcribe.recording import Recording

PID = methodcaller("getpid")
ENDLESS = methodcaller("match", "a" * 99)  # it holds the GIL


def with_pool(timeout=60):
    def decorate(test):
        async def run():
            pool = HelperPool("Working", timeout)
            system = Remote(pool, partial(importlib.import_module, "os"))
            pattern = Remote(pool, partial(re.compile, "(a*)*b"))
            helper = psutil.Process(await system.call(PID))
            try:
                await test(system, pattern, helper)
                await asyncio.to_thread(wait_for, lambda: is_gone(helper))
                assert await system.call(PID) != helper.pid
            finally:
                system.close()

        return lambda: asyncio.run(run())

    return decorate


@with_pool()
async def test_work_is_killed_when_its_caller_leaves_and_holds_up_no_other(system, pattern, helper):
    work = asyncio.create_task(pattern.call(ENDLESS))
    await asyncio.sleep(0.1)
    assert await system.call(PID) != helper.pid
    work.cancel()


@with_pool(timeout=0.5)
async def test_work_is_killed_when_its_time_is_up(system, pattern, helper):
    with pytest.raises(RequestError, match=r"Working took longer than 0\.5 s \(--prepare-timeout\)"):
        await pattern.call(ENDLESS)


@with_pool()
async def test_a_helper_outlives_an_error_and_its_death_fails_one_job(system, pattern, helper):
    with pytest.raises(RequestError, match="No such file") as caught:
        await system.call(methodcaller("stat", "/absent"))
    assert (caught.value.reason, await system.call(PID)) == (Reason.INTERNAL, helper.pid)
    with pytest.raises(RequestError, match="Working failed: its process ended with status 3"):
        await system.call(methodcaller("_exit", 3))


@with_pool()
async def test_a_helper_that_died_while_idle_fails_nothing(system, pattern, helper):
    helper.kill()
    assert await system.call(PID) != helper.pid  # at once, before the pool can notice


@with_pool()
async def test_a_helper_ends_with_the_last_object_that_it_holds(system, pattern, helper):
    assert await pattern.call(methodcaller("findall", "b")) == [""]
    pattern.close()
    assert await system.call(PID) == helper.pid
    system.close()


@with_pool()
async def test_an_object_that_is_closed_during_its_first_job_is_not_kept(system, pattern, helper):
    work = asyncio.create_task(pattern.call(methodcaller("findall", "b")))
    await asyncio.sleep(0)  # the job has its place, but not yet a helper
    pattern.close()
    assert await work == [""]
    system.close()


@with_pool(timeout=0.5)
async def test_time_without_the_cpu_counts_only_towards_a_far_longer_limit(system, pattern, helper):
    assert await system.call(methodcaller("system", "sleep 0.7")) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(helpers, "_PATIENCE", 0.1)
        with pytest.raises(RequestError, match="took longer"):
            await system.call(methodcaller("system", "sleep 0.7"))


@with_pool()
async def test_an_object_that_is_closed_during_a_fork_is_not_kept(system, pattern, helper):
    ask = ForkServer.ask

    async def ask_and_close(server, question):
        answer = await ask(server, question)
        if type(question).__name__ == "_Fork":
            system.close()
        return answer

    server = helper.parent()
    helper.kill()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ForkServer, "ask", ask_and_close)
        assert await pattern.call(methodcaller("findall", "b")) == [""]
    pattern.close()
    await asyncio.to_thread(wait_for, lambda: is_gone(server))


def test_the_fork_server_gets_no_recording():
    async def run():
        pool = HelperPool("Decoding", 60, has_state=True)
        with closing(Recording(sound_file(silence(1)), "audio", 1, pool)) as recording:
            assert len(await recording.peek(100)) == 100
            assert not pool._server.keys
            server = psutil.Process(pool._server.child.pid)
        await asyncio.to_thread(wait_for, lambda: is_gone(server))

    asyncio.run(run())
