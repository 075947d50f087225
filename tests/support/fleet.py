"""What must hold through any front of several replicas: the Python client, HAProxy or Ray Serve."""

import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import vinotap
from tests.support.servers import wait_for


def status_at(client, affinity):
    return client.with_metadata({"x-vinotap-affinity": affinity}).status()


def assert_a_proxy_serves(client, replicas=()):
    """Streams, errors, cancels, affinity, and a conversation that outlives its replica.

    A proxy that bounds a replica's load sends a poll past a busy one, so it needs direct clients of its `replicas`.
    """
    homes = {}
    wait_for(lambda: homes.update({status_at(client, key := uuid.uuid4().hex).pid: key}) or len(homes) == 2)
    [(pid, name), _] = homes.items()
    with pytest.raises(vinotap.VinotapError) as caught:
        list(client.generate("Hi", top_p=2))
    assert (caught.value.reason, caught.value.field) == ("INVALID_VALUE", "top_p")

    with closing(client.generate("Once", ignore_eos=True, n=8, affinity=name)) as endless:
        next(event for event in endless if event.text)
    # Left running, it would hold its blocks for minutes.
    for home, key in homes.items():
        wait_for(lambda: (status := status_at(client, key)).pid == home and not status.load.kv_blocks_used, 15)  # noqa: B023

    def turn():
        question = vinotap.user("Tell me more about the sea, its tides and its storms. " * 3)
        *_, last = client.generate([question], conversation_id=name, max_tokens=4)
        return last.done

    def turn_if_possible():
        with suppress(vinotap.VinotapError):
            return turn()

    def is_running_at_home():
        statuses = [replica.status() for replica in replicas] or [status_at(client, name)]
        return any(status.pid == pid and status.load.running for status in statuses)

    assert [done.usage.cached_tokens > 0 for done in (turn(), turn(), turn(), turn())] == [False, True, True, True]
    # The proxy does not send on a request whose replica dies: on the other one, this would run until its deadline.
    with ThreadPoolExecutor(1) as pool:
        [once] = client.replicas()  # a client that does not try again itself
        running = pool.submit(once.generate_unary, "Once", ignore_eos=True, n=8, affinity=name, timeout=60)
        wait_for(is_running_at_home)
        os.kill(pid, signal.SIGKILL)
    assert running.exception().reason == "UNAVAILABLE"
    assert wait_for(turn_if_possible).turn.number == 5
