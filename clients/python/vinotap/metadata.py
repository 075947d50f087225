"""The gRPC metadata that clients, gateways and the service agree on."""

import re
import uuid

REQUEST_ID = "x-request-id"
# A gateway that has checked a caller's key states the result, for a service that has no keys of its own.
TENANT, OPERATOR = "x-vinotap-tenant", "x-vinotap-operator"
# With this, a service with one model refuses other names too. Clients set it when their replicas differ.
EXACT_MODEL = "x-vinotap-exact-model"

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def request_id(given: str) -> str:
    """The caller's id if it is safe to log, else a new one."""
    return given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
