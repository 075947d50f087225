import asyncio
import time

import psutil

from tests.support.needs import ROOT
from tests.support.servers import is_gone, wait_for
from vinotap_service.processes import children
from vinotap_service.processes.channel import Child

MODULE = "tests.processes.test_channel"


def have_a_child(channel):
    with children.spawn(MODULE) as child:
        channel.send(child.pid)
        channel.receive()


def test_a_childs_own_children_end_when_it_is_killed(monkeypatch):
    async def run():
        child = await Child.start("test", f"{MODULE}:have_a_child")
        grandchild = psutil.Process(await child.receive())
        await child.kill()
        return grandchild

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    grandchild = asyncio.run(run())
    wait_for(lambda: is_gone(grandchild))


if __name__ == "__main__":
    children.follow_parent()
    time.sleep(120)
