"""The one place where exceptions become gRPC statuses."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from vinotap_service.errors import Reason, RequestError
from vinotap_service.serving.metrics import Metrics

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.MODEL_LOADING: grpc.StatusCode.UNAVAILABLE,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.NO_PROGRESS: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.CONFLICT: grpc.StatusCode.ABORTED,
    Reason.STORE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.STORE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.INVALID_API_KEY: grpc.StatusCode.UNAUTHENTICATED,
}
_RETRY_SECONDS = {Reason.OVERLOADED: 1, Reason.MODEL_LOADING: 5, Reason.SHUTTING_DOWN: 1, Reason.STORE_UNAVAILABLE: 1}
# The text travels in the trailers twice, once percent-encoded, and clients refuse trailers from 8 KB.
_MAX_MESSAGE_BYTES = 1024


def code_of(error: RequestError) -> grpc.StatusCode:
    return _CODES.get(error.reason, grpc.StatusCode.INVALID_ARGUMENT)


async def abort(context: Context, error: RequestError, metrics: Metrics) -> None:
    metrics.count_failure(error.reason)
    code = code_of(error)
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason.name, domain="vinotap"))
    if error.field:
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[{"field": error.field}]))
    if seconds := _RETRY_SECONDS.get(error.reason):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": seconds}))
    await context.abort(code, message, (("grpc-status-details-bin", status.SerializeToString()),))
