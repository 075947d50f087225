"""The gateway's settings, each named after its flag."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class GatewayOptions:
    target: tuple[str, ...]
    cors_origin: tuple[str, ...]
    keep_alive: float
    max_connections: int
    max_request_mb: int
    max_reply_mb: int
    max_text_mb: int
    max_buffered_mb: int
    max_json_depth: int
    progress_timeout: float
    max_messages: int
    max_images: int
    max_tools: int
    max_stop_strings: int
    max_inputs: int
    max_values: int
    allow_host: tuple[str, ...]
    no_ui: bool


class Keys(Protocol):
    def tenant_of(self, authorization: str) -> str | None: ...

    def is_operator(self, authorization: str) -> bool: ...

    def any_key(self) -> str | None: ...
