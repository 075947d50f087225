"""Sets up a process's logs and traces."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

# Their messages come from the runtime or the system. Any other's may quote what a user sent.
_IMPERSONAL_ERRORS = (RuntimeError, OSError, FloatingPointError, MemoryError)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, part: str) -> None:
        super().__init__()
        self._as_json = as_json
        self._part = part

    def format(self, record: logging.LogRecord) -> str:
        facts: dict[str, Any] = dict(getattr(record, "facts", {}))
        if request_id := getattr(record, "request_id", ""):
            facts["request_id"] = request_id
        trouble = _describe(error, bool(request_id)) if record.exc_info and (error := record.exc_info[1]) else ""
        if not self._as_json:
            words = [self.formatTime(record), f"{record.levelname:<7}", record.getMessage()]
            return " ".join([*words, *(f"{name}={value}" for name, value in facts.items())]) + (
                trouble and f"\n{trouble}"
            )
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "part": self._part, "pid": record.process}
        return json.dumps({**head, "message": record.getMessage(), **facts, **({"error": trouble} if trouble else {})})


def _describe(error: BaseException, in_request: bool) -> str:
    if not in_request:
        return "".join(traceback.format_exception(error))
    words = f": {error}" if isinstance(error, _IMPERSONAL_ERRORS) else ""
    return f"Traceback:\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}{words}"


def configuration() -> tuple[str, str]:
    """The level and style in force, for a child process to log likewise."""
    return logging.getLevelName(
        logging.getLogger("vinotap_service").getEffectiveLevel()
    ), "json" if is_json() else "text"


def set_up_logs(level: str, style: str, part: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style == "json" or (style == "auto" and not sys.stderr.isatty()), part))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    # Only our own loggers: at lower levels, libraries log the URLs that users send.
    for package in ("vinotap_service", "vinotap_gateway"):
        logging.getLogger(package).setLevel(level.upper())


def is_json() -> bool:
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return any(isinstance(formatter, _Formatter) and formatter._as_json for formatter in formatters)


def set_up_traces(endpoint: str | None, part: str) -> Callable[[], object]:
    """Returns what sends the last spans."""
    if not (endpoint or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")):
        return lambda: None
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": f"vinotap-{part}"}))
    url = endpoint and f"{endpoint.removesuffix('/v1/traces')}/v1/traces"
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=2)))
    trace.set_tracer_provider(provider)
    return provider.shutdown
