"""The light distribution's lists, and what vinotap says without each extra. e2e/test_install.py really installs it."""

import re
import tomllib

import pytest
from PIL import Image

from tests.support.hub import mock_hub
from tests.support.needs import ROOT
from tests.support.pictures import encode
from tests.support.tiny import checkpoint_of
from vinotap_service import installation
from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import Reason, RequestError, StartupError
from vinotap_service.media.audio import AudioReader
from vinotap_service.media.decoding import open_picture
from vinotap_service.models.store.preparation import prepare

COMPLETE, LIGHT = (tomllib.loads((ROOT / at / "pyproject.toml").read_text())["project"] for at in (".", "runtime"))
EXTRAS = LIGHT["optional-dependencies"]
RED = Image.new("RGB", (64, 64), "red")


@pytest.fixture
def no_extras(monkeypatch):
    monkeypatch.setattr(installation, "has_extra", lambda extra: False)


def test_the_light_distribution_with_its_extras_is_the_complete_one():
    extras = [one for extra in installation.EXTRAS for one in EXTRAS[extra]]
    assert sorted(LIGHT["dependencies"] + extras) == sorted(COMPLETE["dependencies"])
    assert EXTRAS.keys() == {"ray", *installation.EXTRAS}
    assert EXTRAS["ray"] == COMPLETE["optional-dependencies"]["ray"]
    assert [LIGHT[key] == COMPLETE[key] for key in ("scripts", "requires-python")] == [True, True]
    assert (COMPLETE["name"], LIGHT["name"]) == (installation.COMPLETE, installation.LIGHT)


@pytest.mark.parametrize("extra", installation.EXTRAS)
def test_the_advice_names_each_package_of_an_extra(extra):
    names = [re.match(r"[\w-]+", one)[0] for one in EXTRAS[extra]]
    assert sorted(re.findall(r"'([\w-]+)[<>]", installation.advice(extra))) == sorted(names)
    assert installation.has_extra(extra)


@pytest.mark.parametrize(
    ("read", "advice"),
    [
        (lambda: open_picture(encode(RED, "HEIF"), "file", 1), r"file is a HEIC .* `heif` .*pip install 'pillow-heif"),
        (lambda: AudioReader(b"RIFF", "file", 1), r"file is a recording.* `audio` .*pip install 'av"),
    ],
)
def test_an_input_that_needs_an_extra_names_it(no_extras, read, advice):
    with pytest.raises(RequestError, match=advice) as caught:
        read()
    assert (caught.value.reason, caught.value.field) == (Reason.UNSUPPORTED, "file")


@pytest.mark.parametrize("brand", [b"avif", b"mif1"])
def test_avif_is_not_taken_for_heic(no_extras, brand):
    data = encode(RED, "AVIF")
    assert open_picture(data[:8] + brand + data[12:], "file", 1).format == "AVIF"


@pytest.mark.parametrize("form", ["folder", "file", "test/model", "test/model:Q8_0"])
def test_what_needs_converting_is_refused_before_its_weights_are_downloaded(no_extras, form, tmp_path):
    checkpoint = checkpoint_of("qwen3")
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    model = {"folder": checkpoint, "file": tmp_path / "m.gguf"}.get(form, form)
    advice = r"needs torch; install the extra `convert` .*pip install .*'optimum-intel.* or run `vinotap pull`"
    with mock_hub(checkpoint, tmp_path) as hub, pytest.raises(StartupError, match=advice):
        prepare(ModelOptions(str(model), tmp_path / "cache"))
    assert not [path for path in hub.seen if path.endswith((".safetensors", ".gguf"))]
    assert not list(tmp_path.glob("cache/*/*"))
