"""One tenant sends input that could hurt others, again and again, while another sends short requests.

`python -m tests.benchmarks.hostile` fails if a target is missed.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from statistics import median
from types import SimpleNamespace

import psutil

from tests.benchmarks.load import random_tokens, stream
from tests.benchmarks.report import note, section
from tests.benchmarks.traffic import EMBEDDER
from tests.support import hostile_connections, hostile_requests, hostile_shares
from tests.support.models import LARGE_MODEL, VISION_MODEL
from tests.support.servers import Server, is_gone

MODULES = {"connections": hostile_connections, "requests": hostile_requests, "shares": hostile_shares}
SENDERS = {f"{kind}.{one.__name__}": one for kind, module in MODULES.items() for one in module.SENDERS}
CAP_MB = 1500  # above the idle server's memory
MOST_SLOWDOWN, MOST_LINGER_SECONDS, QUIET_CORES = 3, 2, 0.15


def short_request(server):
    """Its seconds, or why it failed."""
    messages = [{"role": "user", "content": f"Say {random_tokens(1)}"}]
    try:
        reply = stream(
            server, headers={"Authorization": "Bearer other"}, messages=messages, max_tokens=8, ignore_eos=True
        )
    except (OSError, IndexError) as error:
        return repr(error)
    return reply.total if reply.status == 200 and "usage" in reply.last else f"{reply.status} {reply.last}"


def probe(server, seconds):
    end, results = time.monotonic() + seconds, []
    while time.monotonic() < end:
        results.append(short_request(server))
        time.sleep(0.3)  # long enough for the other tenant to have the engine to itself in between
    return results


def total(server, read):
    values = []
    for process in server.processes():
        with suppress(psutil.Error):
            values.append(read(process))
    return sum(values)


def megabytes(server):
    return total(server, lambda process: process.memory_info().rss) / 1e6


def cpu_seconds(server):
    return total(server, lambda process: sum(process.cpu_times()[:4]))  # with those of children that have ended


def seconds_until_quiet(server):
    """Until the start of a whole second in which the server is all but idle."""
    began, samples = time.monotonic(), []
    while time.monotonic() < began + 30:
        samples.append((time.monotonic() - began, cpu_seconds(server)))
        if len(samples) > 5 and samples[-1][1] - samples[-6][1] < QUIET_CORES:
            return samples[-6][0]
        time.sleep(0.2)
    return 30


def send(name, address, started, stop):
    os.nice(10)  # a real caller has cores of its own
    started.set()
    SENDERS[name](address, "hostile", stop)


def withstands(server, name, seconds):
    spawning = multiprocessing.get_context("spawn")
    started, stop, memory = spawning.Event(), spawning.Event(), []
    idle = probe(server, 4)
    cap = (resting := megabytes(server)) + CAP_MB
    lasting = server.lasting_processes()

    def enforce_cap():
        while not stop.wait(0.25):
            memory.append(megabytes(server))
            if memory[-1] > cap:
                server.kill()

    address = SimpleNamespace(**{key: getattr(server, key) for key in ("target", "url", "http_port", "grpc_port")})
    (sender := spawning.Process(target=send, args=(name, address, started, stop), daemon=True)).start()
    started.wait()
    (watcher := threading.Thread(target=enforce_cap)).start()
    try:
        results = probe(server, seconds)
    finally:
        stop.set()
        watcher.join()
    sender.join()
    linger, restarted = seconds_until_quiet(server), sum(map(is_gone, lasting))
    failures = [one for one in results if isinstance(one, str)]
    slowdown = median([one for one in results if one not in failures] or [seconds]) / median(idle + probe(server, 2))
    faults = {
        f"{len(failures)} failed, such as {failures[:1]}": failures,
        f"{restarted} processes ended": restarted,
        "the sender failed": sender.exitcode,
        "too slow": slowdown >= MOST_SLOWDOWN,
        "too long busy": linger > MOST_LINGER_SECONDS,
    }
    figures = (
        f"{slowdown:.2f} times as long ({len(results)}), {max(memory) - resting:+.0f} MB, quiet after {linger:.1f} s"
    )
    note(name, "; ".join([figures, *(f"MISSED: {fault}" for fault, found in faults.items() if found)]))
    return not any(faults.values())


def beside_each_sender(rounds=1, names=tuple(SENDERS), seconds=60, model=LARGE_MODEL):
    """One round. Pictures go to the default model, so their senders get a server whose model takes them."""
    verdicts, pictures = [], [name for name in names if "picture" in name]
    groups = {model: [name for name in names if name not in pictures]}
    groups.setdefault(VISION_MODEL, []).extend(pictures)
    for served, group in groups.items():
        if group:
            section(f"{served}: 8 tokens for one tenant, beside {seconds} s of another's hostile input")
            flags = "--api-key", "a:hostile", "--api-key", "b:other", "--log-level", "warning"
            with Server(served, EMBEDDER, *flags) as server:
                verdicts += [withstands(server.ready(), name, seconds) for name in group]
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.benchmarks.hostile", description=__doc__)
    parser.add_argument("--names", nargs="+", choices=SENDERS, default=list(SENDERS), metavar="SENDER")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--model", default=LARGE_MODEL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    sys.exit(not beside_each_sender(**vars(parser.parse_args())))
