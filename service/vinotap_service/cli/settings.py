"""Every setting, once. Each is a flag, and the environment variable VINOTAP_<FLAG>."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from vinotap_service.cli import values
from vinotap_service.cli.values import count, number, one_of, seconds
from vinotap_service.errors import StartupError
from vinotap_service.limits import Limits

Part = TypeVar("Part")

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# The commands that take a flag.
_MODEL = ("serve", "service", "prepare", "check")
_CHATS = ("serve", "service", "check")
_SERVICE = ("serve", "service")
_GATEWAY = ("serve", "gateway")
_SERVERS = ("serve", "service", "gateway")
_CALLERS = ("gateway", "chat")
_RANKS = ("serve", "service", "prepare")
_SAMPLING = ("serve", "service", "chat")

_LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class Flag:
    parse: Callable[[str], Any]
    help: str
    commands: tuple[str, ...]
    repeats: bool
    secret: bool


def _flag(
    default: Any,
    parse: Callable[[str], Any],
    commands: tuple[str, ...],
    help: str,
    repeats: bool = False,
    secret: bool = False,
) -> Any:
    return field(default_factory=lambda: default, metadata={"flag": Flag(parse, help, commands, repeats, secret)})


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser() / "vinotap"


@dataclass(frozen=True, slots=True)
class Settings:
    host: str = _flag("127.0.0.1", str, _SERVERS, "the address to listen on")
    http_port: int = _flag(8000, values.port, _GATEWAY, "the gateway's port")
    grpc_port: int = _flag(50051, values.port, _SERVICE, "the service's port")
    health_port: int | None = _flag(None, values.port, _SERVICE, "a port for the service's own /health and /metrics")
    grpc_socket: Path | None = _flag(None, values.path, ("service",), "a Unix socket to listen on too, without TLS")
    replicas: int = _flag(1, number(int, 1, 256), ("serve",), "service processes, on consecutive ports")
    target: tuple[str, ...] = _flag(("localhost:50051",), values.targets, _CALLERS, "a service to call", True)
    target_ca: Path | None = _flag(None, values.path, _CALLERS, "call with TLS, trusting this authority")
    target_cert: Path | None = _flag(None, values.path, _CALLERS, "the certificate to call with, for mutual TLS")
    target_key: Path | None = _flag(None, values.path, _CALLERS, "its private key")
    tls_cert: Path | None = _flag(None, values.path, _SERVERS, "serve with TLS, and this certificate chain")
    tls_key: Path | None = _flag(None, values.path, _SERVERS, "its private key")
    tls_client_ca: Path | None = _flag(None, values.path, _SERVICE, "admit only gRPC callers whom this has certified")
    api_key: tuple[str, ...] = _flag((), values.words, (*_SERVERS, "chat"), "TENANT:KEY, or KEY", True, secret=True)
    api_key_file: Path | None = _flag(None, values.path, _SERVERS, "a file with one such key on each line")
    allow_host: tuple[str, ...] = _flag((), values.hosts, _GATEWAY, "another Host header to take on loopback", True)
    no_ui: bool = _flag(False, values.boolean, _GATEWAY, "serve no web page")
    grace_period: float = _flag(30, number(float, 0), _SERVERS, "seconds that streams get to finish after SIGTERM")
    stall_timeout: float = _flag(_LIMITS.stall_timeout, seconds, _SERVICE, "seconds after which a step is stuck")
    otlp_endpoint: str | None = _flag(None, values.web_url, _SERVERS, "where to send traces", secret=True)
    log_format: str = _flag("auto", one_of("auto", "json", "text"), _SERVERS, "auto is text on a terminal, else json")
    cors_origin: tuple[str, ...] = _flag((), values.origins, _GATEWAY, "an origin that pages may call from", True)
    keep_alive: float = _flag(10, seconds, _GATEWAY, "seconds of silence before a stream sends a comment")
    log_level: str = _flag(
        "info", one_of("debug", "info", "warning", "error"), (*_SERVERS, "prepare", "check"), "what to log"
    )

    model: str = _flag(DEFAULT_MODEL, str, _MODEL, "a hub id or a folder, with a checkpoint or OpenVINO IR")
    weights: str = _flag("int8", one_of("int8", "int4", "fp16"), _MODEL, "what a checkpoint is converted to")
    revision: str | None = _flag(None, str, _MODEL, "the branch, tag or commit of a hub model")
    model_name: str | None = _flag(None, str, _SERVICE, "the name that replies carry")
    max_context: int | None = _flag(None, number(int, 2), _MODEL, "a shorter context than the model's")
    chat_template: Path | None = _flag(None, values.path, _CHATS, "a Jinja file to use instead of the model's template")
    enable_thinking: bool = _flag(False, values.boolean, (*_SERVICE, "chat"), "think unless a request says otherwise")
    reasoning_format: str = _flag("separate", one_of("separate", "inline"), _SERVICE, "separate, or inline in <think>")
    reasoning_budgets: tuple[int, ...] = _flag(
        (512, 2048, 8192), values.budgets, _SERVICE, "tokens for low,medium,high"
    )
    cache_dir: Path = _flag(
        _user_folder("XDG_CACHE_HOME", "~/.cache"), values.path, _MODEL, "where converted and compiled models are kept"
    )
    trust_remote_code: bool = _flag(False, values.boolean, _MODEL, "run code that comes with the model")
    ranks: tuple[int, ...] = _flag((), values.ranks, _RANKS, "a lower rank to build and serve beside 16", True)
    calibration: Path | None = _flag(None, values.path, _RANKS, "a text file to fit the ranks on")
    min_rank: int = _flag(8, number(int, 1, 16), _SERVICE, "the lowest rank that the balanced mode chooses")

    data_dir: Path = _flag(_user_folder("XDG_DATA_HOME", "~/.local/share"), values.path, _SERVICE, "for conversations")
    store: str | None = _flag(None, values.store_url, _SERVICE, "a Redis or Valkey URL to use instead", secret=True)
    conversation_ttl: float = _flag(7 * 86400, values.duration, _SERVICE, "the idle time, in seconds or as 7d")
    store_mb: int = _flag(1024, count, _SERVICE, "the size of all conversations")
    suggestion_context: int = _flag(1024, number(int, 16), _SERVICE, "the most tokens that autocomplete reads")

    engine: str = _flag("auto", one_of("auto", "paged", "optimum"), _MODEL, "auto, paged, or the fallback optimum")
    device: str = _flag("auto", values.device, _MODEL, "auto, CPU, GPU or GPU.N")
    precision: str = _flag("auto", one_of("auto", "f32", "bf16", "f16"), _MODEL, "auto, f32, bf16 or f16")
    threads: int | None = _flag(None, count, _MODEL, "CPU threads for the model")
    kv_cache_mb: int | None = _flag(None, count, _MODEL, "the size of the attention cache")
    ov_config: Mapping[str, str] = _flag({}, values.properties, _MODEL, "OpenVINO properties, as KEY=VALUE", True)
    image_cache_mb: int = _flag(64, number(int, 0), _SERVICE, "the size of the cache of cut and encoded pictures")
    step_tokens: int = _flag(256, count, _SERVICE, "the most tokens that one step computes")
    speculation: bool = _flag(True, values.boolean, _SERVICE, "guess ahead by prompt lookup: true or false")
    max_sequences: int = _flag(64, count, _SERVICE, "the most choices that run at once")
    allow_image_host: tuple[str, ...] = _flag((), values.hosts, _SERVICE, "a private host for picture URLs", True)

    max_tokens: int | None = _flag(None, number(int), _SAMPLING, "the default for requests")
    do_sample: bool | None = _flag(None, values.boolean, _SAMPLING, "the default for requests: true or false")
    temperature: float | None = _flag(None, number(float), _SAMPLING, "the default for requests")
    top_p: float | None = _flag(None, number(float), _SAMPLING, "the default for requests")
    top_k: int | None = _flag(None, number(int), _SAMPLING, "the default for requests")
    min_p: float | None = _flag(None, number(float), _SAMPLING, "the default for requests")
    repetition_penalty: float | None = _flag(None, number(float), _SAMPLING, "the default for requests")
    presence_penalty: float | None = _flag(None, number(float), _SAMPLING, "the default for requests")
    frequency_penalty: float | None = _flag(None, number(float), _SAMPLING, "the default for requests")
    entropy_alpha: float | None = _flag(None, number(float), _SERVICE, "the default for future_entropy")
    entropy_period: float | None = _flag(None, number(float), _SERVICE, "the default for future_entropy")
    entropy_amplitude: float | None = _flag(None, number(float), _SERVICE, "the default for future_entropy")
    entropy_offset: float | None = _flag(None, number(float), _SERVICE, "the default for future_entropy")
    entropy_phase: float | None = _flag(None, number(float), _SERVICE, "the default for future_entropy")
    entropy_candidates: int | None = _flag(None, number(int), _SERVICE, "the default for future_entropy")
    entropy_top_n: int | None = _flag(None, number(int), _SERVICE, "the default for future_entropy")
    entropy_confidence_threshold: float | None = _flag(None, number(float), _SERVICE, "the default for future_entropy")

    max_requests: int = _flag(_LIMITS.max_requests, count, _SERVICE, "requests admitted, running plus waiting")
    max_request_mb: int = _flag(_LIMITS.max_request_mb, number(int, 1, 2047), _SERVERS, "the size of a request")
    max_text_mb: int = _flag(_LIMITS.max_text_mb, count, _SERVERS, "the size of a request's text, without its pictures")
    max_buffered_mb: int = _flag(512, count, _GATEWAY, "the size of all the large requests that a gateway holds")
    max_values: int = _flag(_LIMITS.max_values, count, _SERVERS, "numbers, strings and objects in a request")
    max_messages: int = _flag(_LIMITS.max_messages, count, _SERVERS, "messages in a request")
    max_prompts: int = _flag(_LIMITS.max_prompts, count, _SERVICE, "raw prompts in a request")
    max_images: int = _flag(_LIMITS.max_images, number(int, 0), _SERVERS, "pictures in a request")
    max_image_megapixels: float = _flag(_LIMITS.max_image_megapixels, number(float, 0), _SERVICE, "a picture's size")
    max_json_depth: int = _flag(_LIMITS.max_json_depth, number(int, 1, 200), _SERVERS, "the nesting of JSON")
    max_stop_strings: int = _flag(_LIMITS.max_stop_strings, count, _SERVERS, "stop strings in a request")
    max_tools: int = _flag(_LIMITS.max_tools, count, _SERVERS, "tools in a request")
    max_n: int = _flag(_LIMITS.max_n, count, _SERVICE, "choices for a prompt")
    max_tokenize_tokens: int = _flag(_LIMITS.max_tokenize_tokens, count, _SERVICE, "tokens in Tokenize and Detokenize")
    image_timeout: float = _flag(_LIMITS.image_timeout, seconds, _SERVICE, "seconds to fetch a picture")
    progress_timeout: float = _flag(_LIMITS.progress_timeout, seconds, _SERVERS, "seconds without progress")

    def part(self, kind: type[Part], prefix: str = "") -> Part:
        """Fills a dataclass whose fields are named after settings."""
        names = [one.name for one in fields(kind) if prefix + one.name in FLAGS]  # type: ignore[arg-type]
        return kind(**{name: getattr(self, prefix + name) for name in names})


FLAGS: dict[str, Flag] = {setting.name: setting.metadata["flag"] for setting in fields(Settings)}


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable_name(name: str) -> str:
    return f"VINOTAP_{name.upper()}"


def read_settings(command: str, given: Mapping[str, str], environment: Mapping[str, str]) -> Settings:
    """A flag wins over its variable, and an empty variable is as if unset."""
    parsed = {}
    for name, flag in FLAGS.items():
        source = flag_name(name) if name in given else variable_name(name)
        text = given.get(name, environment.get(variable_name(name), "").strip() or None)
        if text is not None and command in flag.commands:
            try:
                if not text:
                    raise ValueError("a value")
                parsed[name] = flag.parse(text)
            except ValueError as expected:
                shown = "" if flag.secret else f", not {text!r}"
                raise StartupError(f"{source} must be {expected}{shown}.") from None
    return Settings(**parsed)
