"""The code of the first release, from the repository's history."""

import os
import subprocess

from tests.support.needs import ROOT, missing

COMMIT = "2b08a46"


def released_code():
    """A PYTHONPATH under which `vinotap` and its Python client are the released ones."""
    folder = ROOT / ".tools" / f"release-{COMMIT}"
    packages = ["service", "gateway", "clients/python"]
    archive = subprocess.run(["git", "archive", COMMIT, *packages], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"the commit {COMMIT} in the repository's history")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "--skip-old-files", "-C", folder], input=archive.stdout, check=True)
    return os.pathsep.join(str(folder / package) for package in packages)
