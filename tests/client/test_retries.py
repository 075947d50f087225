"""A request that was running when its replica died is tried on one other at most. One that was refused tries all."""

import asyncio
import subprocess
from contextlib import contextmanager, suppress

import grpc
import pytest

import vinotap
from tests.client.mortal import mortals
from tests.client.standins import StandIn, StandIns, refuse
from tests.support.in_process import LocalService
from tests.support.needs import ROOT, program
from tests.support.servers import environment, free_port, wait_for
from vinotap.v1 import generation_pb2, generation_pb2_grpc

Code = grpc.StatusCode


def unary(target, prompt):
    with vinotap.Client(target) as client:
        return client.generate_unary(prompt, timeout=60).model


def async_stream(target, prompt):
    async def read():
        async with vinotap.AsyncClient(target) as client:
            return "".join([event.text async for event in client.generate(prompt, timeout=60)])

    return asyncio.run(read())


def plain_stub(target, prompt):
    with grpc.insecure_channel(target) as channel:
        request = generation_pb2.GenerateUnaryRequest(request={"prompt": prompt})
        return generation_pb2_grpc.GenerationServiceStub(channel).GenerateUnary(request, timeout=60).model


@contextmanager
def haproxy(replicas, folder):
    """deploy/haproxy.cfg, with a line added for each replica past its two."""
    config, variables = (ROOT / "deploy/haproxy.cfg").read_text(), {"LISTEN": f"127.0.0.1:{free_port()}"}
    last = config.splitlines()[-1]
    for number, replica in enumerate(replicas, 1):
        variables |= {f"REPLICA_{number}": replica.target, f"HEALTH_{number}": replica.health_port}
        config += f"{last.replace('2', str(number))}\n" * (number > 2)
    (folder / "haproxy.cfg").write_text(config)

    def is_up():
        with suppress(vinotap.VinotapError):
            return unary(variables["LISTEN"], "Hi")

    command = [program("haproxy"), "-db", "-f", folder / "haproxy.cfg"]
    with subprocess.Popen(command, env=environment(**variables)) as proxy:
        try:
            wait_for(is_up)
            yield variables["LISTEN"]
        finally:
            proxy.kill()


class Refusing(StandIn):
    def __init__(self, code, reason, message="No."):
        self.refusal = code, reason, message
        super().__init__("a")

    def _find(self, method, request, context, loads=True):
        self._enter(method, request, context)
        refuse(context, *self.refusal)


@pytest.mark.parametrize("call", [unary, async_stream])
def test_a_request_that_kills_its_replicas_kills_two(call, tmp_path):
    with mortals(3, deaths := tmp_path / "deaths") as replicas:
        targets = [one.target for one in replicas]
        with pytest.raises(vinotap.VinotapError) as caught:
            call(targets, "Die")
        assert (caught.value.code, len(deaths.read_text().split())) == (Code.UNAVAILABLE, 2)
        # The dead are never connected to, and so do not count against a request.
        for replica in replicas:
            with vinotap.Client([*(one for one in targets if one != replica.target), replica.target]) as client:
                assert list(client.conversations().conversations) == []


@pytest.mark.parametrize(("call", "most"), [(plain_stub, 1), (unary, 2)])
def test_haproxy_adds_no_try_of_its_own(call, most, tmp_path):
    with mortals(3, deaths := tmp_path / "deaths") as replicas, haproxy(replicas, tmp_path) as address:
        with pytest.raises((vinotap.VinotapError, grpc.RpcError)):
            call(address, "Die")
        assert len(deaths.read_text().split()) == most
        assert call(address, "Hi") == "a"


@pytest.mark.parametrize(
    ("code", "reason", "among_four", "alone"),
    [
        (Code.RESOURCE_EXHAUSTED, "OVERLOADED", 4, 1),
        (Code.UNAVAILABLE, "SHUTTING_DOWN", 4, 3),
        (Code.UNAVAILABLE, "MODEL_LOADING", 4, 1),
        (Code.UNAVAILABLE, "MODEL_FAILED", 2, 1),
        (Code.RESOURCE_EXHAUSTED, "RATE_LIMITED", 1, 1),
    ],
)
def test_how_often_each_failure_is_tried(code, reason, among_four, alone):
    for count, tries in (4, among_four), (1, alone):
        with StandIns(Refusing(code, reason) for _ in range(count)) as replicas:
            with pytest.raises(vinotap.VinotapError) as caught:
                unary([one.target for one in replicas], "Hi")
            assert (caught.value.reason, sum(len(one.seen("Generate")) for one in replicas)) == (reason, tries)


def test_a_model_that_had_already_failed_uses_up_no_try(tiny_export, tmp_path):
    (config := tmp_path / "vinotap.toml").write_text(
        f'[[models]]\nname="a"\nsource="{tiny_export}"\npreload=false\n'
        f'[[models]]\nname="b"\nsource="{tmp_path / "absent"}"\npreload=false\n'
    )
    with LocalService("--config", config) as service, pytest.raises(vinotap.VinotapError) as caught:
        service.client.generate_unary("Hi", model="b")
    refusal = caught.value
    assert refusal.reason == "MODEL_FAILED"
    with StandIns(Refusing(refusal.code, refusal.reason, refusal.message) for _ in range(4)) as replicas:
        with pytest.raises(vinotap.VinotapError):
            unary([one.target for one in replicas], "Hi")
        assert all(one.seen("Generate") for one in replicas)
