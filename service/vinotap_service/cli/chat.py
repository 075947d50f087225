"""`vinotap chat`: a terminal client."""

import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import vinotap
from vinotap.messages import Detail
from vinotap.v1 import status_pb2
from vinotap.v1.message_pb2 import Message, Part
from vinotap_service.cli.security import connect
from vinotap_service.config.schema import Settings
from vinotap_service.errors import StartupError
from vinotap_service.textfiles import decode

_HELP = (
    "/image FILE adds a picture to your next message, and /file FILE a document. "
    "/reset starts over, /exit or Ctrl-D leaves."
)
# A terminal would obey these, and a model can be talked into writing them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    settings: Settings,
    model: str,
    message: str | None,
    images: list[str],
    documents: list[str],
    detail: Detail,
    system: str | None,
) -> int:
    files = [_attach("/image", source, detail) for source in images]
    files += [_attach("/file", source, detail) for source in documents]
    opening = [vinotap.system(system)] if system else []
    history, defaults, failed = list(opening), settings.models[0], False
    # Unless it is asked for, thinking is as the service has it.
    options = {**vars(defaults.sampling), "model": model, "enable_thinking": defaults.chat.enable_thinking or None}
    with connect(settings) as client:
        _wait_for_start(client)
        for line in _typed_lines() if message is None else [_with_piped_input(message)]:
            command, _, argument = line.partition(" ") if message is None else ("", "", "")
            try:
                if command in ("/exit", "/quit"):
                    break
                if command == "/reset":
                    history, files = list(opening), []
                elif command in ("/image", "/file"):
                    files.append(_attach(command, argument.strip(), detail))
                else:
                    question, files = vinotap.user(*files, line), []
                    history += [question, vinotap.assistant(_print_reply(client, [*history, question], options))]
            except (vinotap.VinotapError, StartupError, UnicodeError) as error:
                print(f"vinotap: {error}", file=sys.stderr)
                failed = True
    return int(failed)


def _attach(command: str, source: str, detail: Detail) -> Part:
    path = str(Path(source).expanduser()) if source.startswith("~") else source
    try:
        return vinotap.image(path, detail) if command == "/image" else vinotap.document(path, detail)
    except OSError as error:
        raise StartupError(f"Cannot read the file {source}: {error.strerror}.") from None


def _wait_for_start(client: vinotap.Client) -> None:
    told = ""
    while (status := client.status(timeout=10)).state == status_pb2.STATE_LOADING:
        if status.detail != told:
            print(f"{(told := status.detail)} ...", file=sys.stderr)
        time.sleep(0.5)


def _with_piped_input(message: str) -> str:
    """`cat notes.txt | vinotap chat "Summarize this"` sends the file, and then the message."""
    mode = os.fstat(0).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return message
    return "\n\n".join(filter(None, (decode(sys.stdin.buffer.read(), "the piped input").strip("\n"), message)))


def _typed_lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing)
        print(_HELP, file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def _print_reply(client: vinotap.Client, messages: list[Message], options: dict[str, Any]) -> str:
    """The thought goes to standard error. Ctrl-C ends the reply and not the chat."""
    reply, thinking = "", False
    with suppress(KeyboardInterrupt), closing(client.generate(messages, **options)) as events:
        for event in events:
            reply += event.text
            for warning in event.accepted.warnings:
                print(f"vinotap: {warning}", file=sys.stderr)
            print(_CONTROL_CHARACTERS.sub("", event.reasoning), end="", file=sys.stderr, flush=True)
            if thinking and event.text:
                print("\n", file=sys.stderr)
            thinking = bool(event.reasoning)
            print(_CONTROL_CHARACTERS.sub("", event.text), end="", flush=True)
    print()
    return reply
