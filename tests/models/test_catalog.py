import os
import shutil
import threading
import time

import pytest
from filelock import FileLock

from vinotap_service.cli.models import list_models, print_table, remove_models
from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.store import catalog
from vinotap_service.models.store.entries import ORIGIN, Origin, build_once, entry_name, note
from vinotap_service.models.store.preparation import prepare


def put(cache, kind, label, size, owner=None, identity=()):
    entry = cache / kind / entry_name(label, *(identity or [owner]))
    build_once(entry, lambda target: (target / "config.json").write_text("{}".ljust(size)), owner)
    return entry


def released(cache, name, weights="int8", size=1000):
    """A hub model's entry as earlier versions wrote it: with no record."""
    return put(cache, "models", f"{name}-{weights}", size, identity=(1, name, "main"))


def stored(cache, name, weights="int8", size=1000):
    entry = released(cache, name, weights, size)
    note(entry / ORIGIN, Origin(name, weights, "main"))
    return entry


def listed(cache):
    return [model[:4] for model in catalog.stored_models(cache)]


def folders(cache):
    return [path for path in cache.glob("*/*") if path.is_dir()]


def test_a_model_is_listed_and_removed_with_all_that_was_derived_from_it(tmp_path):
    owner = stored(tmp_path, "a/b")
    for kind in ("compiled", "ranks", "checks", "tokenizers"):
        put(tmp_path, kind, "x-8", 10, owner)
    put(tmp_path, "compiled", "x", 20, stored(tmp_path, "a/b", "int4", 500))
    other = stored(tmp_path, "a/b-c")
    assert listed(tmp_path) == [
        ("a/b", "int4", "main", 520),
        ("a/b", "int8", "main", 1040),
        ("a/b-c", "int8", "main", 1000),
    ]
    assert catalog.stored_models(tmp_path)[0].modified == pytest.approx(time.time(), abs=60)
    assert catalog.remove(tmp_path, "a/b", "int4") == 520
    assert catalog.remove(tmp_path, "a/b") == 1040
    assert folders(tmp_path) == [other]


def test_an_unknown_name_gets_the_known_ones(tmp_path):
    with pytest.raises(StartupError, match="holds no models"):
        catalog.remove(tmp_path / "absent", "a")
    stored(tmp_path, "a/b")
    for name, weights in [("a", None), ("", None), ("*", None), ("~nobody-at-all/x", None), ("a/b", "int4")]:
        with pytest.raises(StartupError, match=r"is not in .* holds a/b \(int8\)\.$"):
            catalog.remove(tmp_path, name, weights)


def test_entries_without_records_are_listed_and_removed(tmp_path):
    released(tmp_path, "a/b-1.5")
    put(tmp_path, "checks", "a/b-1.5", 10)
    put(tmp_path, "ranks", "a/b-1.5-12", 100)
    put(tmp_path, "compiled", "openvino_model-CPU", 7)
    assert listed(tmp_path) == [("a/b-1.5", "int8", "", 1110), ("unknown", "", "", 7)]
    assert (catalog.remove(tmp_path, "a/b-1.5"), catalog.remove(tmp_path, "unknown")) == (1110, 7)
    assert not folders(tmp_path)


def test_entries_without_records_are_served_and_then_have_them(tmp_path):
    entry = released(tmp_path, "a/b")
    compiled = put(tmp_path, "compiled", "openvino_model-CPU", 7)
    assert prepare(ModelOptions("a/b", tmp_path), report=pytest.fail).path == entry
    build_once(compiled, pytest.fail, entry)
    assert listed(tmp_path) == [("a/b", "int8", "main", 1007)]


def test_a_damaged_record_is_ignored(tmp_path):
    (stored(tmp_path, "a/b") / ORIGIN).write_text('["a')
    assert listed(tmp_path) == [("a/b", "int8", "", 1000)]


def test_a_users_own_folder_is_never_removed(tmp_path, monkeypatch):
    own = tmp_path / "models/mine-int8"
    own.mkdir(parents=True)
    (own / "openvino_model.xml").write_text("mine")
    put(tmp_path, "checks", "mine", 10, own)
    assert listed(tmp_path) == [(str(own), "ready", "", 10)]
    monkeypatch.chdir(own.parent)
    assert catalog.remove(tmp_path, "./mine-int8/") == 10
    assert (folders(tmp_path), (own / "openvino_model.xml").read_text()) == ([own], "mine")


def test_a_file_shared_with_the_hubs_cache_frees_nothing(tmp_path):
    os.link(stored(tmp_path, "a/b") / "config.json", tmp_path / "blob")
    assert catalog.remove(tmp_path, "a/b") == 0


def test_an_interrupted_removal_leaves_no_half_entry(tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    stored(tmp_path, "a/b")
    stored(tmp_path, "a/c")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", interrupt)
        with pytest.raises(KeyboardInterrupt):
            catalog.remove(tmp_path, "a/b")
    assert listed(tmp_path) == [("a/c", "int8", "main", 1000)]
    catalog.remove(tmp_path, "a/c")
    assert not folders(tmp_path)


def test_removal_waits_for_the_entrys_lock(tmp_path):
    entry = stored(tmp_path, "a/b")
    remover = threading.Thread(target=catalog.remove, args=(tmp_path, "a/b"))
    with FileLock(entry.with_name(f".{entry.name}.lock")):
        remover.start()
        remover.join(0.3)
        assert entry.is_dir()
    remover.join()
    assert not entry.exists()


def test_the_commands_print_a_table_and_a_line_each(tmp_path, capsys):
    stored(tmp_path, "a/b", size=2_500_000)
    released(tmp_path, "c")
    assert list_models(tmp_path) == 0
    assert [line.split()[:5] for line in capsys.readouterr().out.splitlines()] == [
        ["NAME", "WEIGHTS", "REVISION", "SIZE", "MODIFIED"],
        ["a/b", "int8", "main", "2.5", "MB"],
        ["c", "int8", "-", "0.0", "MB"],
    ]
    assert remove_models(tmp_path, ["a/b", "c", "c"], None) == 0
    first, _ = capsys.readouterr().out.splitlines()
    assert first == "Removed a/b, which freed 2.5 MB. To delete its download too, run: hf cache rm model/a/b"
    print_table(["A", "B"], [("long", 0)])
    assert capsys.readouterr().out == "A      B\nlong   0\n"
