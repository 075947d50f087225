"""Takes the packages of the complete distribution, which lie outside this folder."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedPackages(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if Path(self.root, "PKG-INFO").exists():  # an sdist, which holds them
            return
        checkout = Path(self.root).parent
        project = tomllib.loads((checkout / "pyproject.toml").read_text())
        for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
            build_data["force_include"][str(checkout / package)] = Path(package).name
