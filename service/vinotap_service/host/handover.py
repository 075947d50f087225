"""What the supervisor and its lone replica agree on, so that a successor can take over without failing a request.

1. The old replica lets its ports be shared. The successor loads its models, binds the ports and takes new connections.
2. The old replica sends GOAWAY, so that its callers move over. It finishes its requests and ends.

The supervisor keeps its code through an upgrade, so later releases must keep to these names.
"""

import signal
from typing import TypedDict

REPLACEABLE = "_VINOTAP_REPLACEABLE"  # set only for a replica that may get a successor
PREDECESSOR = "_VINOTAP_PREDECESSOR"  # a `Predecessor` as JSON; set only for a successor
SHARE_PORTS, KEEP_PORTS, RETIRE = signal.SIGUSR1, signal.SIGRTMIN, signal.SIGUSR2
SETTLING_SECONDS = 2  # before GOAWAY, which would cut a connection that is still in its handshake


class Report(TypedDict):
    """A replica sends it with each pulse."""

    loaded: list[str]  # the names of models
    cache_bytes: int  # of their KV caches


class Predecessor(Report):
    resident_bytes: int
