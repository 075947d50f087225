"""`vinotap ps`: the models of a running service."""

import time
from datetime import timedelta

from vinotap.names import state_name
from vinotap.v1 import status_pb2
from vinotap_service.cli.models import print_table
from vinotap_service.cli.security import connect
from vinotap_service.config.schema import Settings
from vinotap_service.resources import MIB


def ps(settings: Settings) -> int:
    with connect(settings) as client:
        by_replica = {replica.target: replica.hosted_models(timeout=10) for replica in client.replicas()}
    several = len(by_replica) > 1
    headings = ["NAME", *["REPLICA"] * several, "STATE", "DEVICE", "MEMORY", "REQUESTS", "UNLOADS IN", "DETAIL"]
    rows = [[one.model.id, *[at] * several, *_facts(one)] for at, models in by_replica.items() for one in models]
    print_table(headings, rows)
    return 0


def _facts(hosted: status_pb2.HostedModel) -> list[str]:
    left = (
        timedelta(seconds=max(round(hosted.expires_at.seconds - time.time()), 0))
        if hosted.HasField("expires_at")
        else "-"
    )
    worker = [hosted.model.device, f"{hosted.memory_bytes // MIB} MiB"] if hosted.pid else ["-", "-"]
    return [state_name(hosted), *worker, str(hosted.load.running + hosted.load.waiting), str(left), hosted.detail]
