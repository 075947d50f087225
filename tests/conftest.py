import hashlib
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from tests.support import templates
from tests.support import tiny as tiny_models
from tests.support.api import GrpcApi, HttpApi
from tests.support.models import CRAMPED_FLAGS, TEXT_MODEL, THREADS, VISION_FLAGS
from tests.support.needs import ROOT
from tests.support.servers import Server
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.store.preparation import prepare


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("VINOTAP_")]:
        del os.environ[name]
    if THREADS:
        os.environ["VINOTAP_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(THREADS)
        torch.set_num_threads(THREADS)


@pytest.fixture(scope="session")
def vision_server():
    """The default model at the default settings."""
    with Server(*VISION_FLAGS) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def text_server():
    with Server(TEXT_MODEL) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def cramped_server():
    with Server(TEXT_MODEL, *CRAMPED_FLAGS) as server:
        yield server.ready()


@pytest.fixture(params=[GrpcApi, HttpApi], ids=["grpc", "http"])
def api_class(request):
    return request.param


@pytest.fixture
def text(api_class, text_server):
    """The text model, once through each API."""
    yield api_class(text_server)
    text_server.assert_serving()


@pytest.fixture
def vision(api_class, vision_server):
    yield api_class(vision_server)
    vision_server.assert_serving()


@pytest.fixture
def cramped(api_class, cramped_server):
    yield api_class(cramped_server)
    cramped_server.assert_serving()


@pytest.fixture(scope="session")
def tiny():
    """Gives a tiny model by its name in support/tiny.py, as a checkpoint and as IR. Copy it before changing it."""

    # Kept between runs, since a conversion takes half a minute, for as long as the code that makes them is the same.
    package = Path(prepare.__code__.co_filename).parents[1]
    makers = [tiny_models.__file__, templates.__file__, ROOT / "constraints.txt", package / "store/converter.py"]
    code = b"".join(Path(file).read_bytes() for file in [*makers, *sorted(package.glob("families/*.py"))])
    folder = (ROOT / ".tools/tiny").resolve() / hashlib.sha256(code).hexdigest()[:16]

    @cache
    def build(name):
        checkpoint = folder / name
        with FileLock(folder / f"{name}.lock"):
            if not checkpoint.exists():
                getattr(tiny_models, name)(folder / f"{name}.partial").rename(checkpoint)
        options = ModelOptions(str(checkpoint), folder / "cache", weights="fp16")
        return SimpleNamespace(checkpoint=checkpoint, export=prepare(options).path)

    return build


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny):
    return tiny("qwen3").checkpoint


@pytest.fixture(scope="session")
def tiny_export(tiny):
    return tiny("qwen3").export
