"""What can be checked without Docker or Kubernetes."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile

import kubernetes_validate
import yaml

from tests.support.needs import ROOT
from vinotap_service.cli.main import parse

# Docker's own parser. It brings Go's runtime, which can crash a process that has OpenVINO and torch in it.
PARSE = """
import dockerfile, json
print(json.dumps([dockerfile.all_cmds(), [step._asdict() for step in dockerfile.parse_file("Dockerfile")]]))
"""


def test_the_manifests_follow_kubernetes_schemas_and_use_real_flags():
    documents = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)
    pods = [document["spec"]["template"]["spec"] for document in documents if document["kind"] == "Deployment"]
    commands = [parse(pod["containers"][0]["args"])[0] for pod in pods]
    assert [command.command for command in commands] == ["service", "gateway"]
    assert all(
        pod["terminationGracePeriodSeconds"] > 10 + int(one.grace_period)
        for pod, one in zip(pods, commands, strict=True)
    )


def test_the_dockerfile_parses_and_copies_what_exists():
    commands, steps = json.loads(subprocess.check_output([sys.executable, "-c", PARSE], cwd=ROOT / "deploy"))
    assert {step["cmd"].lower() for step in steps} <= set(commands)
    copied = [path for step in steps if step["cmd"] == "COPY" for path in step["value"][:-1]]
    assert [path for path in copied if not (ROOT / path).exists()] == []
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert all(package.startswith(tuple(copied)) for package in wheel["packages"])


def test_each_image_copies_enough_to_build_its_distribution(tmp_path):
    _, steps = json.loads(subprocess.check_output([sys.executable, "-c", PARSE], cwd=ROOT / "deploy"))
    stages, wheels = [], {}
    for step in steps:
        *sources, target = step["value"]
        if step["cmd"] == "FROM":
            stages.append(image := tmp_path / target)
            if (tmp_path / sources[0]).exists():
                shutil.copytree(tmp_path / sources[0], image)
        elif step["cmd"] == "COPY":
            for source in sources:
                (folder := image / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
                subprocess.run(["cp", "-r", f"{ROOT / source}{'/.' * (ROOT / source).is_dir()}", folder], check=True)
        elif step["cmd"] == "RUN" and target.startswith("pip install"):
            build = f"{sys.executable} -m pip wheel --no-index --no-deps --no-build-isolation"
            command = target.replace("/source", "./source").replace("pip install", build)
            subprocess.run(command, shell=True, cwd=image, check=True)
            [wheel] = image.glob("*.whl")
            files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
            wheels[wheel.name.partition("-")[0]] = image.name, files
    assert wheels["vinotap"][0] == stages[-1].name  # the default
    assert wheels["vinotap_runtime"] == ("light", wheels["vinotap"][1])
