"""Parses the command line and runs a command."""

import argparse
import logging
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from vinotap_service.cli.settings import FLAGS, Settings, flag_name, read_settings
from vinotap_service.errors import StartupError
from vinotap_service.isolation import forbid_torch
from vinotap_service.logs import set_up_logs
from vinotap_service.processes.children import follow_parent

_COMMANDS = {
    "serve": "run the service and the gateway",
    "service": "run the gRPC service alone",
    "gateway": "run the HTTP gateway alone",
    "prepare": "download, convert and compile a model ahead of time",
    "check": "try a model on this machine, and report what works",
    "chat": "chat with a running service",
}
_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vinotap", description="Serves language and vision models on OpenVINO.")
    parser.add_argument("--version", action="version", version=f"vinotap {version('vinotap')}")
    commands = parser.add_subparsers(dest="command", required=True)
    defaults = Settings()
    for command, summary in _COMMANDS.items():
        epilog = "Each flag is also an environment variable: --top-k is VINOTAP_TOP_K."
        # No abbreviations, since a new flag would break the scripts that use one.
        options = commands.add_parser(command, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        for name, flag in FLAGS.items():
            if command not in flag.commands:
                continue
            default = getattr(defaults, name)
            default = ",".join(map(str, default)) if isinstance(default, tuple) else default
            text = (f"{flag.help} ({default})" if default else flag.help).replace("%", "%%")
            if name == "model":
                options.add_argument("model", nargs="?", metavar="MODEL", help=text)
            elif default is False:
                options.add_argument(flag_name(name), action="store_const", const="true", help=text)
            else:
                options.add_argument(
                    flag_name(name), action="append" if flag.repeats else "store", metavar="X", help=text
                )
        if command == "chat":
            options.add_argument("message", nargs="?", help="ask this and exit")
            options.add_argument("--image", action="append", default=[], help="a file or URL for the first message")
            options.add_argument("--detail", choices=("low", "auto", "high"), default="auto", help="of the pictures")
            options.add_argument("--system", help="a system prompt")
    return parser


def main() -> NoReturn:
    arguments = build_parser().parse_args()
    given = {
        name: ",".join(value) if isinstance(value, list) else value
        for name, value in vars(arguments).items()
        if name in FLAGS and value is not None
    }
    try:
        status = _run(arguments, given)
    except StartupError as error:
        logging.getLogger(__name__).debug("The cause:", exc_info=True)
        print(f"vinotap: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.stdout.flush()
    # Not sys.exit: a thread may be deep in a download or in OpenVINO, where it can be neither stopped nor torn down.
    os._exit(status)


def _run(arguments: argparse.Namespace, given: dict[str, str]) -> int:
    settings = read_settings(arguments.command, given, os.environ)
    _set_up_process(arguments.command, settings)
    match arguments.command:
        case "serve":
            from vinotap_service.cli.supervisor import supervise

            return supervise(settings, given)
        case "service":
            from vinotap_service.cli.service import run_service

            return run_service(settings)
        case "gateway":
            from vinotap_service.cli.gateway import run_gateway

            return run_gateway(settings)
        case "prepare":
            from vinotap_service.cli.loading import prepare

            return prepare(settings)
        case "check":
            from vinotap_service.cli.check import check

            return check(settings)
        case _:
            from vinotap_service.cli.chat import chat

            return chat(settings, arguments.message, arguments.image, arguments.detail, arguments.system)


def _set_up_process(command: str, settings: Settings) -> None:
    follow_parent()
    forbid_torch()
    # Spare thread pools would spin on the cores that the model needs.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children only ever exec
    is_server = command in FLAGS["log_format"].commands
    set_up_logs(settings.log_level, settings.log_format if is_server else "text", command)
