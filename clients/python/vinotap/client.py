"""The blocking client."""

import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, Self, Unpack, cast

import grpc

from vinotap import _calls, names
from vinotap._calls import ChatOptions, EmbedOptions, Inputs, Options, RerankOptions, Source, TranscribeOptions
from vinotap._pool import Attempt
from vinotap._routing import Call, Plan, Result, Steps, Wait
from vinotap.errors import incomplete_stream, translate
from vinotap.messages import File
from vinotap.v1 import conversation_pb2, embedding_pb2, model_pb2, response_pb2, status_pb2, transcription_pb2
from vinotap.v1 import generation_pb2 as pb


class Client(_calls.Connection):
    """Connects to a service or its replicas, and is safe to share between threads. A failed call raises VinotapError.

    `target` is an address, several, or a DNS name that stands for several. A `source` is a list of messages, or a
    string to continue as a raw prompt. A `timeout` is the call's deadline in seconds. Calls of equal `affinity` stay
    on one replica. A call goes only to a replica that has its `model`.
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
        request = _calls.generate_request(source, options)
        return self._stream("Generate", request, "accepted", timeout, _calls.affinity_key(affinity, request))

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
            "GenerateUnary", pb.GenerateUnaryRequest(request=request), timeout, request.model, key
        )
        return reply

    def autocomplete(
        self, requests: Iterable[pb.AutocompleteRequest], *, model: str = "", affinity: str | None = None
    ) -> Generator[pb.AutocompleteResponse, None, None]:
        """Yields the answer to each request that no newer one overtook. It is never retried.

        The stream goes to a replica that has `model`, or else the first request's. That is also the model of every
        request that names none.
        """
        key, rest = _calls.affinity_key(affinity, pb.GenerateRequest()), iter(requests)
        if (first := next(rest, None)) is None:
            return
        with self._next((self._plan(None)).attempts(model or first.model, key, "Autocomplete")) as attempt:
            attempt.streamed, name = True, attempt.route.name or model or first.model
            named = (_calls.for_model(request, name) for request in itertools.chain([first], rest))
            call = self._start(attempt, "Autocomplete", named, key)
            try:
                yield from call
            finally:
                call.cancel()

    def tokenize(self, source: Source, *, timeout: float | None = None, **options: Unpack[ChatOptions]) -> list[int]:
        request = _calls.tokenize_request(source, options)
        return list((self._call("Tokenize", request, timeout, request.model)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "", timeout: float | None = None) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, model=model)
        return str((self._call("Detokenize", request, timeout, model)).text)

    def embed(
        self,
        inputs: Inputs | embedding_pb2.EmbedRequest,
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> embedding_pb2.EmbedResponse:
        """The vector of one text, or of each of several inputs, which are texts or lists of token ids."""
        request = _calls.embed_request(inputs, options)
        reply: embedding_pb2.EmbedResponse = self._call("Embed", request, timeout, request.model)
        return reply

    def rerank(
        self,
        query: str | embedding_pb2.RerankRequest,
        documents: Iterable[str] = (),
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> embedding_pb2.RerankResponse:
        """The documents' indexes and scores, the best first."""
        request = _calls.rerank_request(query, documents, options)
        reply: embedding_pb2.RerankResponse = self._call("Rerank", request, timeout, request.model)
        return reply

    def transcribe(
        self,
        audio: File | transcription_pb2.TranscribeRequest,
        *,
        timeout: float | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> Generator[transcription_pb2.TranscribeResponse, None, None]:
        """Yields the events of a recording's transcript. `audio` is a local file or its bytes."""
        return self._stream("Transcribe", _calls.transcribe_request(audio, options), "started", timeout)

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

    def rename_conversation(self, conversation_id: str, title: str, *, timeout: float | None = None) -> None:
        request = conversation_pb2.RenameConversationRequest(conversation_id=conversation_id, title=title)
        self._call("RenameConversation", request, timeout)

    def delete_conversation(self, conversation_id: str, *, timeout: float | None = None) -> bool:
        request = conversation_pb2.DeleteConversationRequest(conversation_id=conversation_id)
        return bool((self._call("DeleteConversation", request, timeout)).deleted)

    def store_response(self, response: response_pb2.StoredResponse, *, timeout: float | None = None) -> None:
        self._call("StoreResponse", response_pb2.StoreResponseRequest(response=response), timeout)

    def response(self, response_id: str, *, timeout: float | None = None) -> response_pb2.StoredResponse:
        request = response_pb2.GetResponseRequest(response_id=response_id)
        reply: response_pb2.GetResponseResponse = self._call("GetResponse", request, timeout)
        return reply.response

    def response_chain(self, response_id: str, *, timeout: float | None = None) -> list[response_pb2.StoredResponse]:
        """The response and all those that it goes on from, oldest first and without their `details`."""
        request = response_pb2.GetResponseChainRequest(response_id=response_id)
        return list(self._call("GetResponseChain", request, timeout).responses)

    def delete_response(self, response_id: str, *, timeout: float | None = None) -> bool:
        request = response_pb2.DeleteResponseRequest(response_id=response_id)
        return bool(self._call("DeleteResponse", request, timeout).deleted)

    def models(self, *, timeout: float | None = None) -> list[status_pb2.Model]:
        """The names that a request can ask for, over all replicas. The default model comes first."""
        if not (plan := self._plan(timeout)).is_lone:
            return self._run(plan.models())
        return list((self._call("ListModels", status_pb2.ListModelsRequest(), timeout)).models)

    def served_models(self, *, timeout: float | None = None) -> list[status_pb2.HostedModel]:
        """Each model once, as on the replica where it is readiest. It has no `state` if its replicas are down."""
        if not (plan := self._plan(timeout)).is_lone:
            return self._run(plan.served_models())
        return self.hosted_models(timeout=timeout)

    def load_model(
        self, model: str, keep_alive_seconds: float | None = None, *, timeout: float | None = None
    ) -> list[status_pb2.HostedModel]:
        """Loads a model on every replica that has it and is up, and returns its state on each."""
        request = model_pb2.LoadModelRequest(model=model, keep_alive_seconds=keep_alive_seconds)
        return self._run((self._plan(timeout)).on_every_host("LoadModel", request))

    def unload_model(self, model: str, *, timeout: float | None = None) -> list[status_pb2.HostedModel]:
        """Unloads a model on every replica that has it and is up, and returns its state on each."""
        request = model_pb2.UnloadModelRequest(model=model)
        return self._run((self._plan(timeout)).on_every_host("UnloadModel", request))

    def replicas(self, model: str | None = None) -> list[Self]:
        """A client for each replica, or for each that has `model`. These clients never retry.

        The methods below describe one replica only.
        """
        return self._each((self._run((self._plan(None)).route(model))).replicas)

    def hosted_models(self, *, timeout: float | None = None) -> list[status_pb2.HostedModel]:
        return names.hosted_by(self.status(timeout=timeout))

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

    def telemetry(self, *, model: str = "", timeout: float | None = None) -> status_pb2.GetTelemetryResponse:
        request = status_pb2.GetTelemetryRequest(model=model)
        reply: status_pb2.GetTelemetryResponse = self._call("GetTelemetry", request, timeout, model)
        return reply

    def close(self) -> None:
        for replica in self._pool.known.values():
            replica.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(
        self, method: str, request: object, timeout: float | None, model: str | None = None, key: str | None = None
    ) -> Any:
        attempts = (self._plan(timeout)).attempts(model, key, method)
        while True:
            with self._next(attempts) as attempt:
                return self._start(attempt, method, request, key)

    def _stream(
        self, method: str, request: Any, opening: str, timeout: float | None, key: str | None = None
    ) -> Generator[Any, None, None]:
        """A stream that begins with the event `opening` and ends with `done`. It is retried until a second event."""
        attempts, has_opened = self._plan(timeout).attempts(request.model, key, method), False
        while True:
            with self._next(attempts) as attempt:
                call, finished = self._start(attempt, method, request, key), False
                try:
                    for event in call:
                        opens, finished = event.HasField(opening), finished or event.HasField("done")
                        if not (opens and has_opened):  # a retry opens again
                            has_opened, attempt.streamed = True, not opens
                            yield event
                finally:
                    call.cancel()
                if not finished:
                    raise incomplete_stream()
                return

    def _plan(self, timeout: float | None) -> Plan:
        if self._pool.is_stale:
            self._pool.resolve()
        return Plan(self._pool, self._only, self._submit, timeout)

    def _next(self, attempts: Iterator[Wait | Attempt]) -> Attempt:
        while isinstance(step := next(attempts), Wait):
            _wait(step)
        return step

    def _run(self, steps: Steps[Result]) -> Result:
        try:
            while True:
                _wait(next(steps))
        except StopIteration as end:
            return cast(Result, end.value)

    def _submit(self, call: Call) -> futures.Future[Any]:
        def finish(done: Any) -> None:
            outcome = done.result() if done.code() is grpc.StatusCode.OK else translate(done)
            call.record(outcome)
            future.set_result(outcome)

        future: futures.Future[Any] = futures.Future()
        call.replica.methods[call.method].future(call.request, **self._options(call)).add_done_callback(finish)
        return future


def _wait(step: Wait) -> None:
    if step.future:
        futures.wait([step.future], step.seconds)
    else:
        time.sleep(step.seconds or 0)
