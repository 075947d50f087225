"""A model's licence, from its files to its cache entry."""

import shutil

import pytest

from tests.support.hub import mock_hub
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.store import conversion
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import prepare

CARD = "---\nlibrary_name: transformers\nlicense: apache-2.0\n---\n# A model\nlicense: none\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, ""),
        ({"README.md": CARD}, "apache-2.0"),
        ({"README.md": CARD.replace("\n", "\r\n")}, "apache-2.0"),
        ({"README.md": "---\nlicense: other\nlicense_name: 'lfm1.0'\nlicense_link: LICENSE\n---\n"}, "lfm1.0"),
        ({"README.md": "---\nlicense:\n- mit\n---\n"}, "mit"),
        ({"README.md": "---\nlicense:\nlanguage: en\n---\n"}, ""),
        ({"README.md": "license: mit\n"}, ""),
        ({"README.md": CARD, "Licence.txt": "Do as you like.\n"}, "Do as you like."),
        ({"README.md": CARD, "LICENSE.pdf": "%PDF-1.7"}, "apache-2.0"),
    ],
)
def test_the_licence_file_comes_before_the_model_card(tmp_path, files, expected):
    for name, text in {"config.json": "{}", **files}.items():
        (tmp_path / name).write_bytes(text.encode())
    assert ModelFolder(tmp_path, "test").license == expected


def test_a_download_keeps_the_licence(tiny_export, tmp_path):
    (shutil.copytree(tiny_export, tmp_path / "published") / "README.md").write_text(CARD)
    with mock_hub(tmp_path / "published", tmp_path):
        assert prepare(ModelOptions("test/model", tmp_path / "cache")).license == "apache-2.0"


def test_a_conversion_keeps_the_licence_and_a_new_one_makes_no_entry_stale(
    tiny_checkpoint, tiny_export, tmp_path, monkeypatch
):
    def copy_the_export(source, job, report):  # the converter knows nothing of licences, and is slow
        shutil.copytree(tiny_export, job[0], dirs_exist_ok=True)

    monkeypatch.setattr(conversion, "_run_converter", copy_the_export)
    source = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    (source / "LICENSE").write_text("Do as you like.")
    first = prepare(options := ModelOptions(str(source), tmp_path / "cache"))
    assert first.license == "Do as you like."
    (source / "README.md").write_text(CARD)
    assert prepare(options).path == first.path
