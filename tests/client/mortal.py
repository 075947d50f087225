"""Stand-in replicas in processes of their own, so that a request can kill one."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from tests.client.standins import StandIn
from tests.support.needs import ROOT
from tests.support.servers import Handler, http_server


class Mortal(StandIn):
    """The prompt "Die" kills it. It first adds a line to the file that its command names."""

    def _find(self, method, request, context, loads=True):
        if getattr(request, "prompt", "") == "Die":
            with Path(sys.argv[1]).open("a") as deaths:
                print(os.getpid(), file=deaths)
            os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()  # the signal may take a moment to reach this thread
        return super()._find(method, request, context, loads)


class Healthy(Handler):
    def do_GET(self):
        with suppress(ConnectionError):  # HAProxy resets a check's connection
            self.reply(200)


@contextmanager
def mortals(count, deaths):
    deaths.touch()
    with ExitStack() as stack:
        processes = []
        for _ in range(count):
            command = [sys.executable, "-m", __name__, deaths]
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        lines = [process.stdout.readline().split() for process in processes]
        yield [SimpleNamespace(target=target, health_port=port) for target, port in lines]


if __name__ == "__main__":
    with http_server(Healthy) as health:
        print((replica := Mortal("a")).target, health.server_port, flush=True)
        sys.stdin.read()
        replica.stop()
