"""The one place where exceptions become gRPC statuses."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from vinotap_service.errors import Reason, RequestError

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.MODEL_LOADING: grpc.StatusCode.UNAVAILABLE,
    Reason.MODEL_FAILED: grpc.StatusCode.UNAVAILABLE,
    Reason.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.NO_PROGRESS: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.CONFLICT: grpc.StatusCode.ABORTED,
    Reason.STORE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.STORE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.INVALID_API_KEY: grpc.StatusCode.UNAUTHENTICATED,
    Reason.PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
}
_RETRY_SECONDS = {
    **dict.fromkeys((Reason.OVERLOADED, Reason.RATE_LIMITED, Reason.SHUTTING_DOWN, Reason.STORE_UNAVAILABLE), 1),
    **dict.fromkeys((Reason.MODEL_LOADING, Reason.MODEL_FAILED), 5),
}
# The text travels in the trailers twice, once percent-encoded, and clients refuse trailers from 8 KB.
_MAX_MESSAGE_BYTES = 1024


def code_of(error: RequestError) -> grpc.StatusCode:
    return _CODES.get(error.reason, grpc.StatusCode.INVALID_ARGUMENT)


def set_status(context: Context, error: RequestError) -> None:
    """The method must then return. `context.abort` raises an error that gRPC keeps, and with it the whole request."""
    code = code_of(error)
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason.name, domain="vinotap"))
    if error.field:
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[{"field": error.field}]))
    if seconds := error.retry_seconds or _RETRY_SECONDS.get(error.reason):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": seconds}))
    context.set_code(code)
    context.set_details(message)
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
