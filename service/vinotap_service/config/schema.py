"""Every setting, once. Its flag, variable, key in the file, help text and line in the manual all come from here."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from vinotap_service.config import values as v

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# The commands that take a setting.
SERVICE = frozenset({"serve", "service"})
GATEWAY = frozenset({"serve", "gateway"})
SERVERS = SERVICE | GATEWAY
PREPARING = SERVICE | {"prepare", "pull"}
LOADING = PREPARING | {"check"}
CLIENTS = frozenset({"chat", "ps"})
CALLERS = CLIENTS | {"gateway"}


@dataclass(frozen=True)
class About:
    value: str  # what --help calls the value; empty for a flag that takes none
    help: str
    commands: frozenset[str] | None  # None: those of its group
    secret: bool


def setting(default: Any, value: str, help: str, commands: frozenset[str] | None = None, secret: bool = False) -> Any:
    return field(default_factory=lambda: default, metadata={"about": About(value, help, commands, secret)})


def group(kind: Any, title: str, commands: frozenset[str], prefix: str = "") -> Any:
    return field(default_factory=kind, metadata={"title": title, "commands": commands, "prefix": prefix})


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser() / "vinotap"


@dataclass(frozen=True)
class Network:
    host: v.Name = setting("127.0.0.1", "ADDRESS", "The address for all ports", SERVERS)
    http_port: v.Port = setting(8000, "PORT", "The gateway's port", GATEWAY)
    grpc_port: v.Port = setting(50051, "PORT", "The service's port")
    health_port: v.Port | None = setting(None, "PORT", "A port for the service's own /health and /metrics")
    grpc_socket: v.File | None = setting(None, "PATH", "A Unix socket to serve on, without TLS", SERVICE - GATEWAY)
    replicas: Annotated[int, v.between(1, 256)] = setting(
        1, "COUNT", "Service processes, on consecutive ports", SERVICE & GATEWAY
    )
    target: Annotated[tuple[v.Target, ...], v.LISTED] = setting(
        ("localhost:50051",), "HOST:PORT", "The replicas to call, or a DNS name for them", CALLERS
    )
    no_ui: bool = setting(False, "", "Serve no web page", GATEWAY)
    keep_alive: v.Seconds = setting(10, "SECONDS", "The silence after which a stream sends a comment", GATEWAY)


@dataclass(frozen=True)
class Security:
    api_key: v.Names = setting(
        (), "KEY", 'TENANT:KEY or KEY, followed by any options, such as " operator"', SERVERS | CLIENTS, secret=True
    )
    api_key_file: v.File | None = setting(None, "FILE", "One such key on each line")
    tls_cert: v.File | None = setting(None, "FILE", "Serve with TLS and this certificate chain")
    tls_key: v.File | None = setting(None, "FILE", "The private key of --tls-cert")
    tls_client_ca: v.File | None = setting(None, "FILE", "Admit only gRPC callers that this CA certified", SERVICE)
    target_ca: v.File | None = setting(None, "FILE", "Call --target with TLS, trusting this CA", CALLERS)
    target_cert: v.File | None = setting(None, "FILE", "The certificate to call with, for mutual TLS", CALLERS)
    target_key: v.File | None = setting(None, "FILE", "The private key of --target-cert", CALLERS)
    allow_host: v.Hosts = setting((), "NAME", "More Host headers that a gateway on loopback accepts, or *", GATEWAY)
    cors_origin: Annotated[tuple[v.Origin, ...], v.LISTED] = setting(
        (), "ORIGIN", "Origins that pages may call from, * or null", GATEWAY
    )
    allow_image_host: v.Hosts = setting(
        (), "HOST", "Private names, addresses or networks that the URLs of images and files may reach, or *", SERVICE
    )


@dataclass(frozen=True)
class Operation:
    max_loaded_mb: v.Count | None = setting(
        None, "MIB", "The memory for all loaded models; unset, the memory that is free at start", SERVICE
    )
    grace_period: Annotated[float, v.between(0)] = setting(30, "SECONDS", "Time for streams to finish after SIGTERM")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], v.LOWER_CASE] = setting(
        "info", "LEVEL", "debug, info, warning or error; debug adds the traceback to a failed start", SERVERS | LOADING
    )
    log_format: Annotated[Literal["auto", "json", "text"], v.LOWER_CASE] = setting(
        "auto", "FORMAT", "json or text; auto is text on a terminal"
    )
    otlp_endpoint: v.WebUrl | None = setting(None, "URL", "Where to send OpenTelemetry traces", secret=True)


@dataclass(frozen=True)
class StoreOptions:
    data_dir: v.File = setting(
        _user_folder("XDG_DATA_HOME", "~/.local/share"),
        "FOLDER",
        "Where conversations and responses are kept; follows XDG_DATA_HOME",
    )
    store: v.StoreUrl | None = setting(None, "URL", "A Redis or Valkey URL to use instead", secret=True)
    conversation_ttl: v.Duration = setting(
        7 * 86400, "TIME", "The idle time after which a conversation or response expires, such as 90m or 7d"
    )
    store_mb: v.Count = setting(1024, "MIB", "The size of all stored turns and responses")


@dataclass(frozen=True)
class Limits:
    max_requests: v.Count = setting(32, "COUNT", "Requests admitted at once, running plus waiting, over all models")
    tenant_requests: v.Count | None = setting(None, "COUNT", "One tenant's requests at once, unless its key says")
    tenant_tokens_per_minute: v.Count | None = setting(
        None, "TOKENS", "One tenant's prompt and generated tokens a minute, unless its key says"
    )
    max_connections: v.Count = setting(1024, "COUNT", "Open connections on each port", SERVERS)
    max_request_mb: Annotated[int, v.between(1, 2047)] = setting(
        64, "MIB", "A request's size, and also all that its URLs download", SERVERS
    )
    max_text_mb: v.Count = setting(8, "MIB", "A request's text: messages, tools and schemas, but no file", SERVERS)
    max_buffered_mb: v.Count = setting(
        512, "MIB", "Large requests and replies in a gateway; a tenant gets half, or one larger request", GATEWAY
    )
    max_reply_mb: v.Count = setting(64, "MIB", "A generated reply that is not streamed", SERVERS)
    max_values: v.Count = setting(1_000_000, "COUNT", "Values in a request, counted before it is parsed", SERVERS)
    max_messages: v.Count = setting(4096, "COUNT", "Messages in a request", SERVERS)
    max_prompts: v.Count = setting(256, "COUNT", "Raw prompts in a request")
    max_images: Annotated[int, v.between(0)] = setting(16, "COUNT", "Images in a request", SERVERS)
    max_image_megapixels: Annotated[float, v.between(0)] = setting(128, "NUMBER", "An image's size")
    max_pages: v.Count = setting(100, "COUNT", "Pages that are read of the PDFs and TIFFs in a request")
    max_inputs: v.Count = setting(2048, "COUNT", "Texts to embed, or documents to rerank, in a request", SERVERS)
    max_audio_minutes: Annotated[float, v.between(0)] = setting(1440, "NUMBER", "A recording's length")
    max_json_depth: Annotated[int, v.between(1, 200)] = setting(
        64, "DEPTH", "The nesting of an HTTP body, and of JSON inside a request", SERVERS
    )
    max_stop_strings: v.Count = setting(64, "COUNT", "Stop strings in a request", SERVERS)
    max_tools: v.Count = setting(256, "COUNT", "Tools in a request", SERVERS)
    max_n: v.Count = setting(16, "COUNT", "Choices for a prompt")
    max_tokenize_tokens: v.Count = setting(262_144, "TOKENS", "Tokens in Tokenize and Detokenize")
    header_timeout: v.Seconds = setting(10, "SECONDS", "The time for a caller to send a request's headers", SERVERS)
    image_timeout: v.Seconds = setting(15, "SECONDS", "The time to fetch an image or a file")
    prepare_timeout: v.Seconds = setting(
        60, "SECONDS", "The CPU time to decode a file, render a template or compile a grammar"
    )
    progress_timeout: v.Seconds = setting(
        600, "SECONDS", "The time in which a request gets no work, sends no body or is not read", SERVERS
    )
    stall_timeout: v.Seconds = setting(
        120, "SECONDS", "The time after which a step, of up to --step-tokens tokens, counts as hung"
    )


@dataclass(frozen=True)
class ModelOptions:
    """What is loaded, and how OpenVINO runs it."""

    model: v.Name = DEFAULT_MODEL  # a hub id, a folder or a GGUF file
    cache_dir: v.File = setting(
        _user_folder("XDG_CACHE_HOME", "~/.cache"),
        "FOLDER",
        "Where converted and compiled models are kept; follows XDG_CACHE_HOME",
        LOADING | {"list", "rm"},
    )
    revision: v.Name | None = setting(None, "REVISION", "The branch, tag or commit of a hub model; unset, main")
    weights: Annotated[Literal["int8", "int4", "fp16"], v.LOWER_CASE] = setting(
        "int8", "FORMAT", "The quantization that a checkpoint is converted to: int8, int4 or fp16"
    )
    int4_method: Annotated[Literal["auto", "gptq", "rtn"], v.LOWER_CASE] = setting(
        "auto", "METHOD", "gptq calibrates; rtn is quick and worse; auto is gptq, unless only rtn is in the cache"
    )
    calibration: v.File | None = setting(
        None, "FILE", "Text to calibrate int4 weights and ranks on; unset, the model's own writing"
    )
    max_context: Annotated[int, v.between(2)] | None = setting(
        None, "TOKENS", "The context in force is the least of this, the model's and the KV cache's"
    )
    pooling: Annotated[Literal["cls", "mean", "lasttoken"], v.LOWER_CASE] | None = setting(
        None, "MODE", "cls, mean or lasttoken, for an embedding model; unset, what its files say"
    )
    trust_remote_code: bool = setting(False, "", "Run code that comes with the model")
    engine: Annotated[Literal["auto", "paged", "optimum"], v.LOWER_CASE] = setting(
        "auto", "ENGINE", "auto, paged, or optimum for the fallback engine"
    )
    device: v.Device = setting("auto", "DEVICE", "auto, CPU, GPU or GPU.N")
    precision: Annotated[Literal["auto", "f32", "bf16", "f16"], v.LOWER_CASE] = setting(
        "auto", "TYPE", "f32, bf16 or f16; auto is f32 on a CPU and OpenVINO's choice on a GPU"
    )
    kernels: Annotated[Literal["auto", "native", "openvino"], v.LOWER_CASE] = setting(
        "auto", "KERNELS", "native or openvino; auto takes whichever measures faster on this CPU"
    )
    draft_model: v.Name | None = setting(
        None, "MODEL", "A small model with the same tokenizer, for speculative decoding; it changes no reply"
    )
    threads: v.Count | None = setting(None, "COUNT", "CPU threads; unset, the container's quota or OpenVINO's choice")
    kv_cache_mb: v.Count | None = setting(None, "MIB", "The fixed size of the KV cache, which is also the prefix cache")
    ov_config: v.Properties = setting(
        {}, "KEY=VALUE", "OpenVINO properties, or one JSON object; they override the rest"
    )


@dataclass(frozen=True)
class Serving:
    model_name: v.Name | None = setting(None, "NAME", "The first model's name, if not MODEL")
    preload: bool = setting(True, "BOOL", "Whether it loads at start; if false, its first request loads it")
    idle_unload: v.Duration | None = setting(None, "TIME", "Unload it after this idle time, such as 300 or 5m")
    step_tokens: v.Count = setting(256, "TOKENS", "The most that one step computes; fewer keep streams smoother")
    max_sequences: v.Count = setting(64, "COUNT", "The most choices in a batch; others take turns")
    equal_tokens_from: v.Count | None = setting(
        None, "COUNT", "The choices under way from which tenants get equal tokens; unset, 3/4 of --max-requests"
    )
    speculation: bool = setting(True, "BOOL", "Speculative decoding, by prompt lookup and --draft-model")
    image_cache_mb: Annotated[int, v.between(0)] = setting(64, "MIB", "Half for decoded tiles, half for encoded ones")
    suggestion_context: Annotated[int, v.between(16)] = setting(1024, "TOKENS", "The most that autocomplete reads")


@dataclass(frozen=True)
class ChatOptions:
    chat_template: v.File | None = setting(None, "FILE", "A Jinja template to use for chats", SERVICE | {"check"})
    enable_thinking: bool = setting(False, "", "Think unless a request says otherwise", SERVICE | {"chat"})
    reasoning_format: Annotated[Literal["separate", "inline"], v.LOWER_CASE] = setting(
        "separate", "FORMAT", "separate, or inline between <think> tags in the content"
    )
    reasoning_budgets: v.ThoughtBudgets = setting((512, 2048, 8192), "LOW,MEDIUM,HIGH", "Tokens of thought by effort")


@dataclass(frozen=True)
class RankOptions:
    ranks: v.Ranks = setting((), "RANK", "Lower ranks to build, and to serve beside 16")
    min_rank: v.Rank = setting(8, "RANK", "The lowest rank that the balanced power mode chooses", SERVICE)


@dataclass(frozen=True)
class AdapterOptions:
    adapter: v.AdapterSources = setting(
        {}, "NAME=SOURCE", "A LoRA adapter in PEFT's format, from a folder or the hub, to serve as MODEL:NAME"
    )


@dataclass(frozen=True)
class SamplingOptions:
    """Also the fields of GenerateRequest with the same names. None leaves a value to the next layer of defaults."""

    max_tokens: Annotated[int, v.between(0)] | None = setting(None, "TOKENS", "The longest reply")
    do_sample: bool | None = setting(None, "BOOL", "If false, the likeliest token is always taken")
    temperature: Annotated[float, v.between(0, 2)] | None = setting(None, "NUMBER", "0 to 2; 0 is greedy")
    top_p: Annotated[float, v.between(0, 1)] | None = setting(None, "NUMBER", "The share of probability to keep")
    top_k: Annotated[int, v.between(-1)] | None = setting(None, "COUNT", "The likeliest tokens to keep; 0 keeps all")
    min_p: Annotated[float, v.between(0, 1)] | None = setting(None, "NUMBER", "A floor, as a share of the likeliest")
    repetition_penalty: Annotated[float, v.between(0.01, 100)] | None = setting(None, "NUMBER", "1 is none")
    repetition_window: Annotated[int, v.between(-1)] | None = setting(
        None, "TOKENS", "How many of the latest tokens the repetition penalty covers; -1 is all"
    )
    presence_penalty: Annotated[float, v.between(-2, 2)] | None = setting(None, "NUMBER", "-2 to 2; 0 is none")
    frequency_penalty: Annotated[float, v.between(-2, 2)] | None = setting(None, "NUMBER", "-2 to 2; 0 is none")


@dataclass(frozen=True)
class EntropyOptions:
    """Also the fields of FutureEntropy in entropy.proto. None leaves a value to the next layer of defaults."""

    alpha: Annotated[float, v.between(-1, 1)] | None = setting(None, "NUMBER", "A fixed alpha instead of a wave")
    period: Annotated[float, v.between(1, 10**9)] | None = setting(None, "TOKENS", "The wave's period")
    amplitude: Annotated[float, v.between(0, 100)] | None = setting(None, "NUMBER", "The wave's amplitude")
    offset: Annotated[float, v.between(-1, 1)] | None = setting(None, "NUMBER", "The wave's mean")
    phase: Annotated[float, v.between(-(10**6), 10**6)] | None = setting(None, "RADIANS", "The wave's phase")
    candidates: Annotated[int, v.between(1, 64)] | None = setting(None, "COUNT", "How many tokens are tried")
    top_n: Annotated[int, v.between(2, 1000)] | None = setting(None, "COUNT", "Next tokens that make up an entropy")
    confidence_threshold: Annotated[float, v.between(0, 1)] | None = setting(
        None, "NUMBER", "A token this likely is taken without looking ahead"
    )
    wave: bool = False  # a request's choice of a wave over the operator's fixed alpha
    trace: bool = False


@dataclass(frozen=True)
class ModelSettings:
    """All that each model can have of its own."""

    name: v.Name = DEFAULT_MODEL
    aliases: v.Names = ()
    options: ModelOptions = group(ModelOptions, "Loading a model", LOADING)
    serving: Serving = group(Serving, "Serving a model", SERVICE)
    chat: ChatOptions = group(ChatOptions, "Chat and thinking", SERVICE)
    ranks: RankOptions = group(RankOptions, "Ranks", PREPARING)
    adapters: AdapterOptions = group(AdapterOptions, "Adapters", PREPARING)
    sampling: SamplingOptions = group(SamplingOptions, "Sampling defaults", SERVICE | {"chat"})
    entropy: EntropyOptions = group(EntropyOptions, "Future-entropy defaults", SERVICE, prefix="entropy_")


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelSettings, ...] = (ModelSettings(),)  # the first is the default
    network: Network = group(Network, "Network", SERVICE)
    security: Security = group(Security, "Security", SERVERS)
    operation: Operation = group(Operation, "Operation", SERVERS)
    conversations: StoreOptions = group(StoreOptions, "Conversations", SERVICE)
    limits: Limits = group(Limits, "Limits", SERVICE)
