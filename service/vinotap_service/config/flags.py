"""The schema as a flat list of flags, and as the options of a command."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import create_model
from pydantic_settings import BaseSettings, CliSettingsSource, NoDecode

from vinotap_service.config.schema import About, ModelSettings, Settings


@dataclass(frozen=True)
class Flag:
    name: str  # as a key of the file
    title: str  # of its group
    per_model: bool
    commands: frozenset[str]
    about: About
    default: Any

    @property
    def repeats(self) -> bool:
        return isinstance(self.default, tuple | dict) and "," not in self.about.value

    @property
    def shown_default(self) -> str:
        """Empty for a setting that is off or unset."""
        if isinstance(self.default, Path):
            return str(self.default).replace(str(Path.home()), "~", 1)
        parts = self.default if isinstance(self.default, tuple) else [self.default]
        return ",".join(map(str, parts)).lower() if self.default else ""


def _flags() -> Iterator[Flag]:
    for root in (Settings, ModelSettings):
        for group in (one for one in fields(root) if one.metadata):
            facts, defaults = group.metadata, getattr(root(), group.name)
            for one in (one for one in fields(defaults) if one.metadata):
                about, default = one.metadata["about"], getattr(defaults, one.name)
                commands = about.commands or facts["commands"]
                yield Flag(facts["prefix"] + one.name, facts["title"], root is ModelSettings, commands, about, default)


FLAGS = {flag.name: flag for flag in _flags()}


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable_name(name: str) -> str:
    return f"VINOTAP_{name.upper()}"


@cache
def raw_settings(command: str) -> type[BaseSettings]:
    """A command's settings as text, which is how the sources read them. They are validated once they are layered."""
    texts: dict[str, Any] = {
        name: (Annotated[list[str], NoDecode] if flag.repeats else str, None)
        for name, flag in FLAGS.items()
        if command in flag.commands
    }
    return create_model("Raw", __base__=BaseSettings, **texts, model=(str, None), config=(str, None))


def add_flags(parser: argparse.ArgumentParser, command: str) -> CliSettingsSource[Any]:
    """Adds the command's flags under their groups' titles. The result reads them from the parsed arguments."""
    section = cache(parser.add_argument_group)

    def add(_: object, *names: str, **options: Any) -> None:
        if flag := FLAGS.get(options["dest"]):
            options["help"] = f"{flag.about.help} ({flag.shown_default})".removesuffix(" ()").replace("%", "%%")
            options |= {"metavar": flag.about.value} if flag.about.value else {"action": "store_const", "const": "true"}
            section(flag.title).add_argument(*names, **options)

    parser.add_argument(
        "--config", metavar="FILE", default=argparse.SUPPRESS, help="A TOML file of settings and models"
    )
    # No text means None, since "null" is a value of --cors-origin.
    return CliSettingsSource(
        raw_settings(command), root_parser=parser, add_argument_method=add, cli_kebab_case=True, cli_parse_none_str="\0"
    )
