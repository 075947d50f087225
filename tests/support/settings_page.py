"""Writes the tables of docs/settings.md from the schema: `make docs`."""

import subprocess
import sys
from itertools import groupby

from tests.support.needs import ROOT

PATH = ROOT / "docs/settings.md"
MARK = "<!-- The rest of this page is written by `make docs`, from config/schema.py. -->\n"


def tables():
    from vinotap_service.config.flags import FLAGS, flag_name

    for title, flags in groupby(FLAGS.values(), lambda flag: (flag.title, flag.per_model)):
        yield from ("", f"### {title[0]}{' (per model)' * title[1]}", "")
        yield from ("| Flag | Value | Default | Meaning |", "|---|---|---|---|")
        for flag in flags:
            meaning = flag.about.help.replace("<think>", "`<think>`").replace("*", "`*`")
            value = flag.about.value + ", ..." * flag.repeats
            yield f"| `{flag_name(flag.name)}` | {value} | {flag.shown_default} | {meaning} |"


def render():
    # In a process of its own, since the default folders follow the environment.
    command = [sys.executable, "-c", f"from {__spec__.name} import tables; print(*tables(), sep='\\n')"]
    written = subprocess.check_output(command, cwd=ROOT, env={"HOME": "/home/user"}, text=True)
    return PATH.read_text().partition(MARK)[0] + MARK + written


if __name__ == "__main__":
    PATH.write_text(render())
