"""What the sync and the async client share: connections, requests and metadata."""

import copy
import hashlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict

import grpc

from vinotap._pool import Attempt, Pool, Replica
from vinotap._routing import Call
from vinotap.messages import File
from vinotap.metadata import EXACT_MODEL
from vinotap.v1.budget_pb2 import Budget
from vinotap.v1.embedding_pb2 import EmbedRequest, RerankRequest
from vinotap.v1.entropy_pb2 import FutureEntropy
from vinotap.v1.generation_pb2 import (
    AutocompleteRequest,
    GenerateRequest,
    OutputFormat,
    Prompt,
    ReasoningEffort,
    Revision,
    TokenIds,
    TokenizeRequest,
    ToolChoice,
)
from vinotap.v1.message_pb2 import Message, Part, Tool
from vinotap.v1.transcription_pb2 import TranscribeRequest

DEFAULT_TARGET = "localhost:50051"

_OPENING_BYTES = 256
HEALTHY = b"\x08\x01"  # a HealthCheckResponse of SERVING, which spares the client a dependency

Source = str | Sequence[Message]
Inputs = str | Iterable[str | Sequence[int] | Prompt]

_CHANNEL_OPTIONS = {
    # Log probabilities can outgrow gRPC's 4 MiB.
    "grpc.max_receive_message_length": -1,
    # A long prompt is silent, so only pings can tell a busy service from a dead one.
    "grpc.keepalive_time_ms": 5000,
    "grpc.keepalive_timeout_ms": 5000,
    "grpc.http2.max_pings_without_data": 0,
    # Find a restarted service within a second, not within gRPC's two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, this is gRPC's connection timeout
    "grpc.enable_http_proxy": 0,
}


class ChatOptions(TypedDict, total=False):
    """The fields that change a chat's prompt."""

    model: str
    tools: Sequence[Tool]
    enable_thinking: bool | None
    chat_template_kwargs: Mapping[str, Any]
    tool_choice: ToolChoice | Mapping[str, Any]
    reasoning_effort: ReasoningEffort.ValueType | str
    continue_final_message: bool


class Options(ChatOptions, total=False):
    """The fields of GenerateRequest, as keyword arguments; generation.proto explains each.

    This list serves type checkers only: at run time, any field of GenerateRequest is taken.
    """

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float]
    seed: int | None
    do_sample: bool | None
    n: int | None
    stop: Sequence[str]
    logprobs: bool
    top_logprobs: int
    echo: bool
    ignore_eos: bool
    prediction: str
    parallel_tool_calls: bool | None
    output_format: OutputFormat | Mapping[str, Any]
    conversation_id: str
    turn_id: str
    revision: Revision | Mapping[str, Any]
    clear_system_prompt: bool
    future_entropy: FutureEntropy | Mapping[str, Any]
    budget: Budget | Mapping[str, Any]
    keep_alive_seconds: float | None
    suffix: str
    truncate: bool
    thinking_budget: int | None
    repetition_window: int | None


class ModelOptions(TypedDict, total=False):
    model: str
    keep_alive_seconds: float | None


class EmbedOptions(ModelOptions, total=False):
    """The fields of EmbedRequest; embedding.proto explains each."""

    dimensions: int | None
    truncate: bool
    prompt_name: str
    normalize: bool | None


class RerankOptions(ModelOptions, total=False):
    """The fields of RerankRequest; embedding.proto explains each."""

    top_n: int | None
    truncate: bool
    max_tokens_per_document: int | None


class TranscribeOptions(ModelOptions, total=False):
    """The fields of TranscribeRequest; transcription.proto explains each."""

    language: str
    prompt: str
    translate: bool
    temperature: float


class Connection:
    """The base of both clients: their channels, their metadata, and how a call is started."""

    _channels: Any  # grpc or grpc.aio

    def __init__(
        self,
        target: str | Sequence[str] = DEFAULT_TARGET,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        grpc_options: Mapping[str, Any] | None = None,
        via: Mapping[str, str] | None = None,
    ) -> None:
        """`via` gives another way to reach a target, such as a Unix socket."""
        targets = [one.strip() for one in (target.split(",") if isinstance(target, str) else target)]
        if not (targets and all(targets)):
            raise ValueError("A target must be HOST:PORT, or several of them.")

        def connect(address: str, name: str | None) -> Any:
            authority = {"grpc.default_authority": name} if name else {}
            address = (via or {}).get(name or address, address)
            # On a Unix socket, a ping to a service that has just closed fails the replies that are not read yet.
            local = {"grpc.http2.bdp_probe": 0} if address.startswith("unix:") else {}
            options = list({**_CHANNEL_OPTIONS, **authority, **local, **(grpc_options or {})}.items())
            if credentials:
                return self._channels.secure_channel(address, credentials, options)
            return self._channels.insecure_channel(address, options)

        self.target = ",".join(targets)
        self._pool = Pool(targets, connect)
        self._only: Replica | None = None
        self._metadata = {"authorization": f"Bearer {api_key}"} if api_key else {}

    def with_metadata(self, metadata: Mapping[str, str]) -> Self:
        """A client that also sends this metadata, over the same connections."""
        view = copy.copy(self)
        view._metadata = {**self._metadata, **metadata}
        return view

    def _each(self, replicas: Iterable[Replica]) -> list[Self]:
        views = [(copy.copy(self), replica) for replica in replicas]
        for view, replica in views:
            view._only, view.target = replica, replica.address
        return [view for view, _ in views]

    def _start(self, attempt: Attempt, method: str, request: Any, key: str | None) -> Any:
        if method != "Autocomplete":  # its requests are a stream, which `for_model` adapts one by one
            request = _adapted(request, attempt)
        extra = {"x-vinotap-affinity": key} if key else {}
        extra |= {EXACT_MODEL: "true"} if attempt.route.is_exact else {}
        return attempt.replica.methods[method](request, timeout=attempt.timeout, metadata=self._with(extra))

    def _with(self, extra: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
        return tuple({**self._metadata, **extra}.items())

    def _options(self, call: Call) -> dict[str, Any]:
        return {"timeout": call.timeout, "metadata": self._with(call.metadata)}


def _adapted(request: Any, attempt: Attempt) -> Any:
    """The request with the routed model's name, and with its deadline less the time spent. Copied only if changed."""
    inner, name = getattr(request, "request", request), attempt.route.name
    renames = name is not None and name != inner.model
    is_late = isinstance(inner, GenerateRequest) and inner.budget.deadline_ms > 0 and attempt.spent > 0.001
    if not (renames or is_late):
        return request
    request = copy.deepcopy(request)
    inner = getattr(request, "request", request)
    if renames:
        inner.model = name
    if is_late:
        inner.budget.deadline_ms = max(inner.budget.deadline_ms - 1000 * attempt.spent, 1)
    return request


def for_model(request: AutocompleteRequest, model: str) -> AutocompleteRequest:
    """The request, with this model unless it names its own."""
    if model and not request.model:
        request = copy.copy(request)
        request.model = model
    return request


def generate_request(source: Source | GenerateRequest, options: Options) -> GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if isinstance(fields.get("stop"), str):  # protobuf would make a stop string of each letter
        fields["stop"] = [fields["stop"]]
    if not isinstance(source, GenerateRequest):
        source = GenerateRequest(**{"prompt" if isinstance(source, str) else "messages": source, **fields})
    elif fields:
        raise TypeError("Pass either a GenerateRequest or options, not both.")
    if source.conversation_id and not source.turn_id:  # so that a retry cannot store the turn twice
        source = copy.deepcopy(source)
        source.turn_id = uuid.uuid4().hex
    return source


def tokenize_request(source: Source, options: ChatOptions) -> TokenizeRequest:
    fields: dict[str, Any] = {"prompt" if isinstance(source, str) else "messages": source, **options}
    return TokenizeRequest(**fields)


def embed_request(inputs: Inputs | EmbedRequest, options: EmbedOptions) -> EmbedRequest:
    if isinstance(inputs, EmbedRequest):
        _refuse_options(inputs, options)
        return inputs
    return EmbedRequest(inputs=map(_prompt, [inputs] if isinstance(inputs, str) else inputs), **options)


def _prompt(given: str | Sequence[int] | Prompt) -> Prompt:
    if isinstance(given, Prompt):
        return given
    return Prompt(text=given) if isinstance(given, str) else Prompt(tokens=TokenIds(ids=given))


def rerank_request(query: str | RerankRequest, documents: Iterable[str], options: RerankOptions) -> RerankRequest:
    if isinstance(query, RerankRequest):
        _refuse_options(query, options or documents)
        return query
    # Protobuf would make a document of each letter of a string.
    return RerankRequest(query=query, documents=[documents] if isinstance(documents, str) else documents, **options)


def transcribe_request(audio: File | TranscribeRequest, options: TranscribeOptions) -> TranscribeRequest:
    if isinstance(audio, TranscribeRequest):
        _refuse_options(audio, options)
        return audio
    return TranscribeRequest(audio=audio if isinstance(audio, bytes) else Path(audio).read_bytes(), **options)


def _refuse_options(request: object, options: object) -> None:
    if options:
        raise TypeError(f"Pass either a whole {type(request).__name__} or its fields, not both.")


def _mark_of(part: Part) -> bytes:
    """Files are told apart by their last bytes, since their headers are often alike."""
    if (kind := part.WhichOneof("kind")) in (None, "text"):
        return part.text[:_OPENING_BYTES].encode()
    file = getattr(part, str(kind))
    return bytes(file.data[-_OPENING_BYTES:] or file.url[-_OPENING_BYTES:].encode())


def affinity_key(affinity: str | None, request: GenerateRequest) -> str | None:
    """A key that is equal for requests that are likely to share a prefix in the KV cache."""
    if not (key := affinity or request.conversation_id):
        parts = (part for message in request.messages[:8] for part in message.content[:8])
        opening = request.prompt[:_OPENING_BYTES].encode() or b"".join(map(_mark_of, parts))
        return hashlib.sha256(opening[:_OPENING_BYTES]).hexdigest() if len(opening) >= _OPENING_BYTES else None
    # Metadata must be short, printable ASCII; a proxy needs only equal values for equal keys.
    if len(key) > 128 or not (key.isascii() and key.isprintable()) or key != key.strip():
        return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return key
