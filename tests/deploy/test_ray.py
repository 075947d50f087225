"""Ray reaches for outside addresses by itself, so it runs in a network namespace that has only loopback."""

import subprocess
import sys

import pytest

from tests.support.models import TEXT_MODEL
from tests.support.needs import ROOT, missing
from tests.support.servers import environment, run_vinotap


@pytest.mark.slow
def test_a_cluster_of_two_nodes(tmp_path):
    # With its own process ids too, so that all of Ray ends with it.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*isolated, "true"]).returncode:
        missing("the right to make namespaces")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")  # else it asks cloud metadata
    command = [
        *isolated,
        sys.executable,
        "-m",
        "tests.deploy.two_nodes",
        run_vinotap("prepare", TEXT_MODEL).stdout.strip(),
    ]
    result = subprocess.run(
        command, cwd=ROOT, env=environment(HOME=tmp_path), capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
