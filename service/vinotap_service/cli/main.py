"""Parses the command line and runs a command."""

import argparse
import logging
import os
import sys
from pkgutil import resolve_name
from typing import NoReturn

from vinotap_service.config.flags import FLAGS, add_flags
from vinotap_service.config.schema import DEFAULT_MODEL, LOADING, Settings
from vinotap_service.config.sources import read_settings
from vinotap_service.errors import StartupError
from vinotap_service.installation import version
from vinotap_service.isolation import forbid_torch
from vinotap_service.logs import set_up_logs
from vinotap_service.processes.children import follow_parent

# Each command's summary and function, which is imported only to be run.
_COMMANDS = {
    "serve": ("run the service and the gateway", "host.supervisor:supervise"),
    "service": ("run the gRPC service alone", "cli.service:run_service"),
    "gateway": ("run the HTTP gateway alone", "cli.gateway:run_gateway"),
    "pull": ("download, convert and compile models ahead of time", "cli.prepare:prepare"),
    "prepare": ("the same as pull", "cli.prepare:prepare"),
    "list": ("list the models on disk, with their sizes", "cli.models:list_models"),
    "rm": ("delete models from disk", "cli.models:remove_models"),
    "ps": ("show which models a running service has loaded", "cli.ps:ps"),
    "check": ("try models on this machine, and report what works", "cli.check:check"),
    "chat": ("chat with a running service", "cli.chat:chat"),
}
_OPERANDS = {**dict.fromkeys(LOADING, " [MODEL ...]"), "rm": " MODEL ...", "chat": " [MESSAGE]"}
_EPILOG = "Each setting is also a variable and a key of the config file: --top-k is VINOTAP_TOP_K and top_k."
_INTERRUPTED = 130


def parse(words: list[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """The arguments, and the settings among them as they were typed."""
    parser = argparse.ArgumentParser("vinotap", description="Serves language and vision models on OpenVINO.")
    parser.add_argument("--version", action="version", version=f"vinotap {version()}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command, (summary, _) in _COMMANDS.items():
        usage = f"vinotap {command} [OPTIONS]{_OPERANDS.get(command, '')}"
        # No abbreviations, since a new flag would break the scripts that use one.
        options = commands.add_parser(
            command, help=summary, usage=usage, description=summary, epilog=_EPILOG, allow_abbrev=False
        )
        if words[:1] == [command]:
            _add_own_arguments(options, command)
            flags = add_flags(options, command)
    arguments, rest = parser.parse_known_args(words)
    if rest and (arguments.command not in LOADING or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # models that come after a flag
        arguments.models += rest
    settings = {name: value for name, value in vars(arguments).items() if name in FLAGS or name == "config"}
    return arguments, flags(parsed_args=settings)()


def main() -> NoReturn:
    arguments, given = parse(sys.argv[1:])
    try:
        settings = read_settings(arguments.command, given, getattr(arguments, "models", ()))
        _set_up_process(arguments.command, settings)
        status = _run(arguments, given, settings)
    except StartupError as error:
        logging.getLogger(__name__).debug("The cause:", exc_info=True)
        print(f"vinotap: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.stdout.flush()
    # Not sys.exit: a thread may be deep in a download or in OpenVINO, where it can be neither stopped nor torn down.
    os._exit(status)


def _add_own_arguments(options: argparse.ArgumentParser, command: str) -> None:
    if command in LOADING:
        about = f"hub ids, folders, GGUF files or names from --config; the first is the default ({DEFAULT_MODEL})"
        options.add_argument("models", nargs="*", metavar="MODEL", help=about)
    elif command == "rm":
        options.add_argument("names", nargs="+", metavar="MODEL", help="as `vinotap list` shows them")
        options.add_argument("--weights", dest="only", metavar="FORMAT", help="Only the copy with these weights")
    elif command == "chat":
        options.add_argument("message", nargs="?", metavar="MESSAGE", help="ask this, after any piped input, and exit")
        options.add_argument("--model", default="", metavar="NAME", help="The model to ask; unset, the default one")
        options.add_argument(
            "--image", action="append", default=[], metavar="FILE", help="Or a URL; for the first message"
        )
        options.add_argument(
            "--file", action="append", default=[], metavar="FILE", help="The same for a PDF, a TIFF or a text file"
        )
        options.add_argument("--detail", choices=("low", "auto", "high"), default="auto", help="The detail of images")
        options.add_argument("--system", metavar="TEXT", help="A system prompt")


def _run(arguments: argparse.Namespace, given: dict[str, str], settings: Settings) -> int:
    run, cache_dir = (
        resolve_name(f"vinotap_service.{_COMMANDS[arguments.command][1]}"),
        settings.models[0].options.cache_dir,
    )
    match arguments.command:
        case "serve":
            return int(run(settings, given, arguments.models))
        case "list":
            return int(run(cache_dir))
        case "rm":
            return int(run(cache_dir, arguments.names, arguments.only))
        case "chat":
            files = arguments.image, arguments.file
            return int(run(settings, arguments.model, arguments.message, *files, arguments.detail, arguments.system))
    return int(run(settings))


def _set_up_process(command: str, settings: Settings) -> None:
    follow_parent()
    forbid_torch()
    # Spare thread pools would spin on the cores that the models need.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children only ever exec
    is_server = command in FLAGS["log_format"].commands
    set_up_logs(settings.operation.log_level, settings.operation.log_format if is_server else "text", command)
