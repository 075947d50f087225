"""The blocking client."""

import time
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self, Unpack

import grpc

from vinotap import _calls
from vinotap._calls import ChatOptions, Options, Source
from vinotap.errors import incomplete_stream
from vinotap.v1 import conversation_pb2, status_pb2
from vinotap.v1 import generation_pb2 as pb


class Client(_calls.Connection):
    """Connects to a service or its replicas, and is safe to share between threads. A failed call raises VinotapError.

    `target` is an address, several, or a DNS name that stands for several. A `source` is a list of messages, or a
    string to continue as a raw prompt. A `timeout` is the call's deadline in seconds. Calls of equal `affinity` stay
    on one replica.
    """

    _channels = grpc

    def generate(
        self,
        source: Source | pb.GenerateRequest,
        *,
        timeout: float | None = None,
        affinity: str | None = None,
        **options: Unpack[Options],
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields a reply's events. Closing or dropping the generator cancels the request."""
        request, accepted = _calls.generate_request(source, options), False
        key = _calls.affinity_key(affinity, request)
        self._resolve()
        for attempt in self._pool.attempts(key, timeout, self._only):
            with attempt:
                time.sleep(attempt.delay)
                call, finished = self._start(attempt, "Generate", request, key), False
                try:
                    for event in call:
                        opens, finished = event.HasField("accepted"), finished or event.HasField("done")
                        if not (opens and accepted):  # a retry is accepted again
                            accepted, attempt.streamed = True, not opens
                            yield event
                finally:
                    call.cancel()
                if not finished:
                    raise incomplete_stream()
                return

    def generate_unary(
        self,
        source: Source | pb.GenerateRequest,
        *,
        timeout: float | None = None,
        affinity: str | None = None,
        **options: Unpack[Options],
    ) -> pb.GenerateUnaryResponse:
        request = _calls.generate_request(source, options)
        key = _calls.affinity_key(affinity, request)
        reply: pb.GenerateUnaryResponse = self._call(
            "GenerateUnary", pb.GenerateUnaryRequest(request=request), timeout, key
        )
        return reply

    def autocomplete(
        self, requests: Iterable[pb.AutocompleteRequest], *, affinity: str | None = None
    ) -> Generator[pb.AutocompleteResponse, None, None]:
        """Yields the answer to each request that no newer one overtook. It is never retried."""
        key = _calls.affinity_key(affinity, pb.GenerateRequest())
        self._resolve()
        with (attempt := next(self._pool.attempts(key, None, self._only))):
            attempt.streamed = True
            call = self._start(attempt, "Autocomplete", iter(requests), key)
            try:
                yield from call

            finally:
                call.cancel()

    def tokenize(self, source: Source, *, timeout: float | None = None, **options: Unpack[ChatOptions]) -> list[int]:
        return list((self._call("Tokenize", _calls.tokenize_request(source, options), timeout)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return str((self._call("Detokenize", pb.DetokenizeRequest(token_ids=token_ids), timeout)).text)

    def conversation(
        self, conversation_id: str, *, timeout: float | None = None
    ) -> conversation_pb2.GetConversationResponse:
        request = conversation_pb2.GetConversationRequest(conversation_id=conversation_id)
        reply: conversation_pb2.GetConversationResponse = self._call("GetConversation", request, timeout)
        return reply

    def conversations(
        self, page_size: int = 0, page_token: str = "", *, timeout: float | None = None
    ) -> conversation_pb2.ListConversationsResponse:
        request = conversation_pb2.ListConversationsRequest(page_size=page_size, page_token=page_token)
        reply: conversation_pb2.ListConversationsResponse = self._call("ListConversations", request, timeout)
        return reply

    def delete_conversation(self, conversation_id: str, *, timeout: float | None = None) -> bool:
        request = conversation_pb2.DeleteConversationRequest(conversation_id=conversation_id)
        return bool((self._call("DeleteConversation", request, timeout)).deleted)

    def models(self, *, timeout: float | None = None) -> list[status_pb2.Model]:
        return list((self._call("ListModels", status_pb2.ListModelsRequest(), timeout)).models)

    def replicas(self) -> list[Self]:
        """A client for each replica, which never retries. The methods below tell of one replica only."""
        self._resolve()
        return self._each()

    def is_serving(self, *, timeout: float | None = None) -> bool:
        """The standard health check, which needs no key."""
        return bool(self._call("Check", b"", timeout) == _calls.HEALTHY)

    def status(self, *, timeout: float | None = None) -> status_pb2.GetStatusResponse:
        reply: status_pb2.GetStatusResponse = self._call("GetStatus", status_pb2.GetStatusRequest(), timeout)
        return reply

    def metrics(self, *, timeout: float | None = None) -> list[status_pb2.MetricFamily]:
        return list((self._call("GetMetrics", status_pb2.GetMetricsRequest(), timeout)).families)

    def stats(self, *, timeout: float | None = None) -> status_pb2.GetStatsResponse:
        reply: status_pb2.GetStatsResponse = self._call("GetStats", status_pb2.GetStatsRequest(), timeout)
        return reply

    def telemetry(self, *, timeout: float | None = None) -> status_pb2.GetTelemetryResponse:
        reply: status_pb2.GetTelemetryResponse = self._call("GetTelemetry", status_pb2.GetTelemetryRequest(), timeout)
        return reply

    def close(self) -> None:
        for replica in self._pool.known.values():
            replica.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, request: object, timeout: float | None, key: str | None = None) -> Any:
        self._resolve()
        for attempt in self._pool.attempts(key, timeout, self._only):
            with attempt:
                time.sleep(attempt.delay)
                return self._start(attempt, method, request, key)
        return None

    def _resolve(self) -> None:
        if self._pool.is_stale:
            self._pool.resolve()
