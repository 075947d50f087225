"""The one exception that the client raises for a failed call."""

import re
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

_BROKEN = re.compile("RST_STREAM|Stream removed")


class VinotapError(Exception):
    """A call failed.

    `reason` is a stable name: one from error.proto, REQUEST_TOO_LARGE, INCOMPLETE_STREAM, or, when the failure did not
    come from the service, the name of `code`. `field` is the request's field at fault. `retry_after` is in seconds.
    """

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode,
        reason: str,
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, code, reason, field, retry_after)
        self.message = message
        self.code = code
        self.reason = reason
        self.field = field
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message


def incomplete_stream() -> VinotapError:
    return VinotapError("The stream ended before its final event.", grpc.StatusCode.UNAVAILABLE, "INCOMPLETE_STREAM")


def translate(error: Any) -> VinotapError:
    code, message = error.code(), error.details() or error.code().name
    reason, field, retry_after = code.name, None, None
    # gRPC refuses an oversized message itself, under the same code as overload.
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        reason, message = "REQUEST_TOO_LARGE", f"The request is larger than --max-request-mb allows: {message}"
    # How a server that is going away, or a proxy that has lost it, can end a call.
    if (code is grpc.StatusCode.CANCELLED and "Locally" not in message and "Channel closed" not in message) or (
        code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN) and _BROKEN.search(message)
    ):
        code, reason = grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE"
    if code is grpc.StatusCode.UNAVAILABLE:
        retry_after = 1.0
    trailers = dict(tuple(error.trailing_metadata() or ()))
    for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        if detail.Unpack(info := error_details_pb2.ErrorInfo()):
            reason = info.reason
        elif detail.Unpack(bad_request := error_details_pb2.BadRequest()) and bad_request.field_violations:
            field = bad_request.field_violations[0].field
        elif detail.Unpack(retry := error_details_pb2.RetryInfo()):
            retry_after = retry.retry_delay.ToMilliseconds() / 1000
    return VinotapError(message, code, reason, field, retry_after)
