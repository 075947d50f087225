"""What one request may ask for. Each limit is the flag of the same name."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from vinotap_service.errors import Reason, RequestError

MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Limits:
    max_requests: int = 32
    max_request_mb: int = 64
    max_text_mb: int = 8
    max_messages: int = 4096
    max_prompts: int = 256
    max_images: int = 16
    max_image_megapixels: float = 128
    max_json_depth: int = 64
    max_stop_strings: int = 64
    max_tools: int = 256
    max_n: int = 16
    max_tokenize_tokens: int = 262_144
    image_timeout: float = 15
    progress_timeout: float = 600
    stall_timeout: float = 120
    max_values: int = 1_000_000

    @asynccontextmanager
    async def progress(self) -> AsyncIterator[None]:
        """Bounds a wait on behalf of a request."""
        try:
            async with asyncio.timeout(self.progress_timeout):
                yield
        except TimeoutError:
            message = f"The request made no progress for {self.progress_timeout:g} s (--progress-timeout)."
            raise RequestError(Reason.NO_PROGRESS, message) from None
