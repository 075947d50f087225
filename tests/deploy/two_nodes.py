"""Starts two Ray nodes, deploys deploy/ray.yaml and tries it. Only test_ray.py runs this, inside its namespace."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import vinotap
from tests.support.fleet import assert_a_proxy_serves
from tests.support.needs import ROOT
from tests.support.servers import wait_for
from tests.support.valkey import Valkey
from vinotap.v1.generation_pb2 import AutocompleteRequest

SET_INTERFACE_FLAGS, UP = 0x8914, 1

assert [name for _, name in socket.if_nameindex() if not name.endswith(("tunl0", "sit0"))] == ["lo"]
fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
os.environ |= {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "hdr(x-vinotap-affinity)",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
}


def ray(*arguments):
    subprocess.run([Path(sys.executable).with_name("ray"), *arguments], check=True)


ray("get-auth-token", "--generate")
node = ("--num-cpus=1", "--object-store-memory=80000000", "--disable-usage-stats")
ray("start", "--head", "--node-ip-address=127.0.0.1", "--include-dashboard=true", *node)
ray("start", "--address=127.0.0.1:6379", "--node-ip-address=127.0.0.2", "--dashboard-agent-listen-port=0", *node)
with Valkey(Path.home()) as valkey, vinotap.Client("127.0.0.1:50051", api_key="secret") as client:
    config = yaml.safe_load((ROOT / "deploy/ray.yaml").read_text())
    config["proxy_location"] = "HeadOnly"  # the nodes share their ports
    models = [{"source": sys.argv[1]}, {"name": "second", "source": sys.argv[1], "preload": False}]
    config["applications"][0]["args"] = {
        "models": models,
        "store": valkey.url,
        "threads": 1,
        "api-key": "secret operator",
    }
    (file := Path.home() / "ray.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([Path(sys.executable).with_name("serve"), "deploy", file], check=True)

    def is_up():
        with suppress(vinotap.VinotapError):
            return client.models(timeout=5)

    wait_for(is_up, 200)
    [answer] = client.autocomplete([AutocompleteRequest(context="Thank you very mu", max_tokens=1)])
    assert answer.suggestion == "ch"
    try:
        client.with_metadata({"authorization": "Bearer wrong"}).status()
        raise AssertionError("a wrong key was taken")
    except vinotap.VinotapError as error:
        assert error.reason == "INVALID_API_KEY"  # noqa: PT017
    for call in (lambda: client.embed("Hi"), lambda: list(client.transcribe(b"Hi"))):
        with pytest.raises(vinotap.VinotapError, match="cannot"):  # the service's answer, and not Ray's UNIMPLEMENTED
            call()
    replica = client.with_metadata({"x-vinotap-affinity": "one"})
    assert replica.generate_unary("Hi", model="second", max_tokens=1).model == "second"
    assert [one.pid for one in replica.unload_model("second")] == [0]
    assert_a_proxy_serves(client)
