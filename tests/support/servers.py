"""Real vinotap processes, and small HTTP servers, on loopback."""

import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil

import vinotap
from tests.support.needs import ROOT

CACHE_DIR = ROOT / ".tools/cache"
VINOTAP = Path(sys.executable).with_name("vinotap")


# Below the ports that the system hands out, and apart for each test worker, so that nothing takes one meanwhile.
_PORTS = itertools.count(10_000 + os.getpid() % 20 * 1000 + random.randrange(300))


def free_port(span=1):
    """The first of `span` consecutive ones."""
    while True:
        ports = [next(_PORTS) for _ in range(span)]
        with suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
            return ports[0]


def wait_for(condition, seconds=60):
    """Polls until `condition` gives something true. The limit only catches a hang."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "gave up waiting"
        time.sleep(min(0.02 + waited / 20, 0.4))  # fast polls over HTTP take most of a core from a loading model
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**changes):
    merged = {**os.environ, "VINOTAP_CACHE_DIR": CACHE_DIR, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_vinotap(*arguments, stdin="", **changes):
    command = [VINOTAP, *map(str, arguments)]
    return subprocess.run(command, env=environment(**changes), input=stdin, capture_output=True, text=True)


class Probes:
    """What a test can learn through `self.client`."""

    def load(self):
        return self.client.status().load

    def metric(self, name, **labels):
        samples = (sample for family in self.client.metrics() for sample in family.samples)
        return sum(
            one.value for one in samples if one.name == f"vinotap_{name}" and labels.items() <= dict(one.labels).items()
        )

    def wait_until_idle(self):
        wait_for(lambda: not ((load := self.load()).running or load.waiting or load.kv_blocks_used), 30)

    def assert_serving(self):
        """Whatever a test did, nothing is left of it and the next request works."""
        self.wait_until_idle()
        assert self.client.generate_unary("Hello", max_tokens=1).usage.completion_tokens == 1


class Server(Probes):
    def __init__(self, *arguments, command="serve", executable=VINOTAP, cwd=None, stderr=None, key=None, **changes):
        assert not os.environ.get("NO_SERVERS"), "`make check` starts no server: use LocalService, or move to tests/e2e"
        self.grpc_port, self.http_port = free_port(span=3), free_port()
        self.target = f"127.0.0.1:{self.grpc_port}"
        self.url = f"http://127.0.0.1:{self.http_port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._data = tempfile.TemporaryDirectory()
        changes = {"VINOTAP_DATA_DIR": self._data.name, "VINOTAP_GRACE_PERIOD": 0.5, **changes}
        self.process = subprocess.Popen(
            [executable, command, *map(str, arguments)],
            env=environment(VINOTAP_GRPC_PORT=self.grpc_port, VINOTAP_HTTP_PORT=self.http_port, **changes),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=stderr or self._log,
            start_new_session=True,
        )
        self.client = vinotap.Client(self.target, api_key=key)
        self.http = httpx.Client(
            base_url=self.url, timeout=300, trust_env=False, headers={"authorization": f"Bearer {key}"} if key else {}
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def health(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.http.get("/health").json()["status"]

    def ready(self):
        wait_for(lambda: self.health() == "ok", 800)
        return self

    def replicas(self):
        return self.http.get("/pool/status").json()["replicas"]

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def lasting_processes(self):
        return [process for process in self.processes() if "helper" not in " ".join(process.cmdline()[2:])]

    def assert_serving(self):
        super().assert_serving()
        assert "Traceback" not in self.log

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.http.close()
        self.process.terminate()
        self.process.wait(30)
        self._log.close()
        self._data.cleanup()


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
