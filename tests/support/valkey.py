"""A real Valkey server on loopback."""

import subprocess
from contextlib import suppress

import redis

from tests.support.needs import program
from tests.support.servers import free_port, wait_for


class Valkey:
    def __init__(self, folder):
        self.port, self._folder = free_port(), folder
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, retry=None)

    def start(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", "", "--dir", self._folder]
        command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", str(self.port), *durable]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(self._answers)
        return self

    def kill(self, *exception):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with suppress(redis.RedisError):
            return self.client.ping()

    __enter__, __exit__ = start, kill
