"""The one place where failures become HTTP statuses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from grpc import StatusCode
from starlette.exceptions import HTTPException

from vinotap import VinotapError

Json = dict[str, Any]

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ABORTED: 409,
    StatusCode.DEADLINE_EXCEEDED: 504,
    StatusCode.UNIMPLEMENTED: 400,  # the service is older than the gateway; clients would retry a 501
}
_STATUSES_BY_REASON = {"REQUEST_TOO_LARGE": 413, "STORE_FULL": 507}
_PARAMS: dict[str | None, str] = {
    "output_format": "response_format",
    "deadline_ms": "x-deadline-ms",
    "sla_latency_ms": "x-sla-latency-ms",
    "max_rank": "x-max-rank",
}


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after

    def body(self) -> Json:
        """The error with all its facts, in the shape that OpenAI's API and vinotap's own share."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail.lower().replace(" ", "_"), f"{error.detail}.")
    if isinstance(error, RequestValidationError):
        [first, *_] = error.errors()
        return ApiError(400, "invalid_value", f"{first['loc'][-1]}: {first['msg']}.", first["loc"][-1])
    if not isinstance(error, VinotapError):
        return ApiError(500, "internal", "The gateway failed; its log says how.")
    status = _STATUSES_BY_REASON.get(error.reason) or _STATUSES.get(error.code, 500)
    message = f"The service cannot be reached: {error}" if error.reason == "UNAVAILABLE" else str(error)
    if error.code is StatusCode.DEADLINE_EXCEEDED and message.endswith(("Deadline Exceeded", "Deadline Exceeded)")):
        message = "The request's deadline passed."  # in place of gRPC's own words
    return ApiError(status, error.reason.lower(), message, _PARAMS.get(error.field, error.field), error.retry_after)


@contextmanager
def in_terms_of(names: Mapping[str, str]) -> Iterator[None]:
    """Gives the field that a refusal names, such as "inputs[3]", the caller's name for it."""
    try:
        yield
    except VinotapError as error:
        field = error.field or ""
        if start := next((name for name in (field, field.partition("[")[0]) if name in names), None):
            error.field = names[start] + field.removeprefix(start)
            if "[" in field or error.message.startswith(field):  # elsewhere a bare name may be an ordinary word
                error.message = error.message.replace(field, error.field, 1)
        raise
