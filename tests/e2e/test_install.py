"""The packages, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.api import HttpApi, picture, user
from tests.support.models import VISION_MODEL, checkpoint
from tests.support.needs import ROOT
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode, number_png
from tests.support.servers import CACHE_DIR, Server, environment, run_vinotap
from tests.support.tiny import checkpoint_of
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.runtime.kernels.build import best_instruction_set
from vinotap_service.models.store.preparation import prepare

# Runs at the start of every Python process. It notes, and prevents, any attempt to reach past loopback.
WATCHDOG = """
import sys

def watch(event, arguments):
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    reporting = event == "import" and arguments[0] == "openvino_telemetry" and arguments[0] not in sys.modules
    if reporting or host not in (None, "127.0.0.1", "localhost"):
        with open(__file__ + ".log", "a") as log:
            print(event, arguments[:2], file=log)
        raise OSError("blocked by the test")

sys.addaudithook(watch)
"""
# Prints each module that cannot be imported.
IMPORT_ALL = """
import pkgutil, vinotap, vinotap_gateway, vinotap_service

for package in vinotap, vinotap_gateway, vinotap_service:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            if not module.name.endswith("__main__"):
                __import__(module.name)
        except ImportError as error:
            print(error.name, module.name)
"""
# Prints a checksum of each tile of one picture, for each model and detail.
CUT = """
import pathlib, sys, zlib
from PIL import Image
from vinotap_service.models.families import new_tiler
from vinotap_service.models.store.folder import ModelFolder

image = Image.effect_mandelbrot((901, 333), (-2, -1, 1, 1), 50).convert("RGB")
for path in sys.argv[1:]:
    tiler = new_tiler(ModelFolder(pathlib.Path(path), ""))
    for layout in (tiler.lay_out(image, detail) for detail in ("low", "auto", "high")):
        print(repr(layout.text), [(zlib.crc32(pixels.tobytes()), tokens) for pixels, tokens in layout.tiles])
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def watched(tmp_path):
    """Variables under which OpenVINO would report usage, and which record it if anything tries."""
    (tmp_path / "watch").mkdir()
    (tmp_path / "watch/sitecustomize.py").write_text(WATCHDOG)
    log = tmp_path / "watch/sitecustomize.py.log"
    yield {"PYTHONPATH": tmp_path / "watch", "CI": None}
    assert not log.exists(), log.read_text()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would take from the working tree, committed to a repository of their own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test", cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_vinotap_serves_offline_without_torch(source, repository, watched, vision_server, tiny, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # It borrows the gigabytes of dependencies. Their .pth files, which point at the checkout, are not read.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+file://{repository}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
        [requirement] = tmp_path.glob("*.whl")
    python = venv / "bin/python"
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--ignore-installed", requirement)
    where = "import vinotap as a, vinotap_gateway as b, vinotap_service as c; print(*a.__path__+b.__path__+c.__path__)"
    assert {Path(path).parent for path in run(python, "-c", where, cwd=tmp_path).split()} == {packages}

    with Server(executable=venv / "bin/vinotap", cwd=tmp_path, **watched) as server:
        assert "906" in HttpApi(server.ready()).ask([user(picture(number_png(906)), NUMBER_QUESTION)]).text
        libraries = [" ".join(one.path for one in process.memory_maps()) for process in server.processes()]
    assert sum("libopenvino" in mapped for mapped in libraries) == 1  # the worker alone
    assert not any("libtorch" in mapped for mapped in libraries)

    # With an empty cache, it first has no compiler and then builds the kernels from its own files.
    if not best_instruction_set():
        return
    model, flags = tiny("qwen3", "int8").export, ("--cache-dir", tmp_path / "cache")
    for kernels, path in (("auto", venv / "bin"), ("native", os.environ["PATH"])):
        options = {"executable": venv / "bin/vinotap", "cwd": tmp_path, "PATH": path, "CXX": None, **watched}
        with Server(model, *flags, "--kernels", kernels, **options) as server:
            assert (
                server.ready().client.generate_unary("One", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
            )
            assert server.log.count("there is no C++ compiler") == (kernels == "auto")
            assert ("openvino kernels" if kernels == "auto" else ", native avx") in server.log


@pytest.fixture(scope="module")
def light(repository, tmp_path_factory):
    """The light distribution as pip installs its wheel, and a copy of the default model's part of the cache."""
    folder = tmp_path_factory.mktemp("light")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository / "runtime")
    run(sys.executable, "-m", "venv", folder / "venv")
    python = (folder / "venv/bin/python", "-I")
    run(*python, "-m", "pip", "install", "-c", ROOT / "constraints.txt", *folder.glob("*.whl"))
    entry = prepare(ModelOptions(VISION_MODEL, CACHE_DIR)).path
    shutil.copytree(entry, folder / "cache/models" / entry.name, copy_function=shutil.copyfile)
    yield SimpleNamespace(python=python, venv=folder / "venv", cache=folder / "cache")
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_light_install_is_small_and_reads_a_picture(source, light, repository, watched, vision_server, tmp_path):
    if source == "git":  # the dependencies are the same, and take most of a minute
        run(*light.python, "-m", "pip", "uninstall", "-y", "vinotap-runtime")
        run(*light.python, "-m", "pip", "install", f"git+file://{repository}#subdirectory=runtime")
    [packages] = light.venv.glob("lib/*/site-packages")
    assert any(packages.glob("transformers/__pycache__/*.pyc"))
    assert sum(path.lstat().st_blocks * 512 for path in packages.rglob("*")) < 700e6
    assert not [*packages.glob("torch*"), *packages.rglob("libx26[45]*")]

    question = [user(picture(number_png(906)), NUMBER_QUESTION)]
    options = {"executable": light.venv / "bin/vinotap", "cwd": tmp_path, **watched}
    # Choosing the kernels would double the time, and the test above builds them from installed files.
    with Server("--cache-dir", light.cache, "--kernels", "openvino", **options) as server:
        own, complete = (HttpApi(one).ask(question) for one in (server.ready(), vision_server))
        assert "906" in own.text
        assert (own.text, own.prompt_tokens) == (complete.text, complete.prompt_tokens)
        refusal = HttpApi(server).refusal([user(picture(encode(draw_text(906), "HEIF")))])
        assert (refusal.status, "pip install 'pillow-heif" in refusal.message) == (400, True)
        server.assert_serving()


@pytest.mark.slow
def test_the_light_install_says_what_needs_the_converter(light, tiny_checkpoint, tiny_export, tmp_path):
    variables = environment(VINOTAP_CACHE_DIR=tmp_path, PYTHONPATH=None)
    for arguments in [tiny_checkpoint], [tiny_export, "--engine", "optimum"]:
        command = [light.venv / "bin/vinotap", "pull", *arguments, "--log-level", "warning"]
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
        assert "needs torch; install the extra `convert` of vinotap-runtime (pip install 'accel" in result.stderr


@pytest.mark.slow
def test_the_light_install_lacks_nothing_that_serving_imports(light):
    failures = [line.split() for line in run(*light.python, "-c", IMPORT_ALL).splitlines()]
    expected = {"gguf": "vinotap_service.models.store.gguf.", "ray": "vinotap_service.cli.cluster"}
    assert {lacking for lacking, _ in failures} == expected.keys()
    assert all(module.startswith(expected[lacking]) for lacking, module in failures)


@pytest.mark.slow
def test_pictures_are_cut_alike_with_and_without_torch(light):
    folders = [checkpoint(VISION_MODEL), *map(checkpoint_of, ("gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl"))]
    without = run(*light.python, "-c", CUT, *folders)
    assert len(without.splitlines()) == 3 * len(folders)
    assert without == run(sys.executable, "-c", f"import torch, torchvision\n{CUT}", *folders)


@pytest.mark.slow
def test_the_converter_sends_nothing(tiny_checkpoint, watched, tmp_path):
    result = run_vinotap("prepare", tiny_checkpoint, "--cache-dir", tmp_path, **watched)
    assert result.returncode == 0, result.stderr


def test_the_client_installs_alone(repository, text_server, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path)
    python = tmp_path / "bin/python"
    run(python, "-m", "pip", "install", "-c", ROOT / "constraints.txt", repository / "clients/python")
    assert not {"numpy", "openvino", "fastapi"} & set(run(python, "-m", "pip", "list").split())
    ask = f"vinotap.Client('{text_server.target}').generate_unary('One, two,', max_tokens=1, temperature=0)"
    assert run(python, "-c", f"import vinotap; print({ask}.choices[0].text)", cwd=tmp_path) == " three\n"
