"""The unit is only verified: no test runs it under systemd."""

import re
import subprocess

from tests.support.needs import ROOT, program
from tests.support.servers import VINOTAP
from vinotap_service.cli.main import parse


def test_systemd_accepts_the_unit_and_its_command_parses(tmp_path):
    unit = (ROOT / "deploy/vinotap.service").read_text()
    [executable, *words] = re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    assert parse(words)[0].command == "serve"
    (tmp_path / "vinotap.service").write_text(unit.replace(executable, str(VINOTAP)))
    command = [program("systemd-analyze"), "verify", tmp_path / "vinotap.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    # A line that it cannot read is only a warning.
    assert (result.returncode, [line for line in result.stderr.splitlines() if "vinotap" in line]) == (0, [])
