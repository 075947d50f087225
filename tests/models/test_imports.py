"""Each process imports only the heavy libraries that it needs."""

import subprocess
import sys

import pytest

from tests.support.models import THREADS, VISION_MODEL, checkpoint
from tests.support.servers import CACHE_DIR

LOAD = """
from vinotap_service.budgets.costs import CostModel
from vinotap_service.engine.core import Engine
from vinotap_service.models.loading import load_model
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.runtime.devices import encode_sample
runner = load_model(ModelOptions({model!r}, Path({cache!r}), threads={threads}, engine="paged")).runner
assert (encode_sample(runner) is None) == (runner.image_tokens is None)
"""
CUT = """
from PIL import Image
from vinotap_service.models.families import family_of
from vinotap_service.models.store.folder import ModelFolder
folder = ModelFolder(Path({path!r}), "")
assert family_of(folder).new_tiler(folder).lay_out(Image.new("RGB", (99, 99)), "low").tiles
"""


def imported_by(code):
    script = f"import sys\nfrom pathlib import Path\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
    return {"openvino", "transformers"} & set(done.stdout.split())


def test_families_and_preparation_import_neither_library():
    modules = ("families", "store.preparation", "variants", "capabilities", "runtime.fallback.tiler")
    assert not imported_by("\n".join(f"import vinotap_service.models.{name}" for name in modules))


@pytest.mark.parametrize("name", ["qwen3", "gemma4", VISION_MODEL])
def test_loading_a_model_does_not_import_transformers(tiny, name):
    model = name if "/" in name else str(tiny(name).export)
    assert imported_by(LOAD.format(model=model, cache=str(CACHE_DIR), threads=THREADS)) == {"openvino"}


@pytest.mark.parametrize("name", ["gemma4", VISION_MODEL])
def test_cutting_an_image_does_not_import_openvino(tiny, name):
    path = checkpoint(name) if "/" in name else tiny(name).checkpoint
    assert imported_by(CUT.format(path=str(path))) == (set() if name == VISION_MODEL else {"transformers"})
