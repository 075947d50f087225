"""A cache that was filled on one machine, and copied to another path with new times on one that has no converter."""

import shutil
from dataclasses import replace

import pytest

from tests.support.models import PROSE, THREADS
from vinotap_service import installation
from vinotap_service.config.schema import ModelOptions, ModelSettings, RankOptions
from vinotap_service.errors import StartupError
from vinotap_service.host.fetching import fetch
from vinotap_service.models.runtime.compiler import graph_identity
from vinotap_service.models.store import conversion
from vinotap_service.models.store.entries import entry_name
from vinotap_service.models.store.preparation import peek_task, prepare
from vinotap_service.models.tasks import Task
from vinotap_service.models.variants.ranks import Ranks


def copy(source, target):
    return shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)


@pytest.fixture
def pull(tiny_checkpoint, tiny_export, tmp_path, monkeypatch):
    """Pulls the checkpoint models/mine, whose export is at hand, into the cache `there`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "_convert", lambda source, target, *rest: copy(tiny_export, target))

    def pull(ranks=(), **options):
        copy(tiny_checkpoint, tmp_path / "models/mine")
        options = ModelOptions("models/mine", tmp_path / "there", threads=THREADS, **options)
        return fetch(ModelSettings(options=options, ranks=RankOptions(ranks=ranks)), print)

    return pull


@pytest.fixture
def move(tmp_path, monkeypatch):
    def move():
        copy(tmp_path / "there", tmp_path / "here")
        shutil.rmtree(tmp_path / "there")
        shutil.rmtree(tmp_path / "models")
        monkeypatch.setattr(installation, "has_extra", lambda extra: False)
        return ModelOptions("models/mine", tmp_path / "here", threads=THREADS)

    return move


def test_a_folder_is_served_by_its_name_with_the_ranks_that_were_built(pull, move, tmp_path, caplog):
    (tmp_path / "text").write_text(PROSE[:1800])
    pulled = pull(ranks=(8,), calibration=tmp_path / "text", max_context=64, kernels="openvino")
    options = move()
    files = fetch(ModelSettings(options=options, ranks=RankOptions(ranks=(8,))), print)
    assert files.folder.path == options.cache_dir / "models" / pulled.folder.path.name
    warning = f"models/mine is not on this machine, so its conversion {files.folder.path} is served"
    assert [one.levelname for one in caplog.records if one.message == warning] == ["WARNING"]
    assert files.rank_figures == pulled.rank_figures
    assert peek_task(options) is Task.GENERATE


def test_a_rank_under_its_released_name_is_kept(tiny_export, tmp_path):
    options = ModelOptions(str(tiny_export), tmp_path)
    entry = tmp_path / "ranks" / entry_name(f"{tiny_export}-8", graph_identity(tiny_export / "openvino_model.xml"))
    entry.mkdir(parents=True)
    assert Ranks(prepare(options), options).graph(8).parent == entry


def test_no_conversion_is_guessed(pull, move, tiny_checkpoint, tmp_path):
    first, second = (pull().folder.path.name for _ in range(2))  # the files' times differ, as after more training
    options = move()
    with pytest.raises(StartupError, match=f"has 2 conversions of it to int8; .*{min(first, second)} \\(int8\\), "):
        prepare(options)
    with pytest.raises(StartupError, match="has no conversions of it to fp16"):
        prepare(replace(options, weights="fp16"))
    copy(tiny_checkpoint, tmp_path / "models/mine")  # it may have changed since
    with pytest.raises(StartupError, match=f"needs torch; .* its folder as MODEL: .*{first}"):
        prepare(options)
