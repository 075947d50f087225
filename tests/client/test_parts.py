"""Documents and recordings as parts of a message."""

from types import SimpleNamespace

import pytest

import vinotap
from vinotap import _calls, limits
from vinotap.v1.generation_pb2 import GenerateRequest

KINDS = pytest.mark.parametrize("kind", ["image", "document", "audio"])


def chat(*parts):
    return GenerateRequest(messages=[vinotap.user(*parts)])


@KINDS
def test_a_part_comes_from_bytes_a_file_or_a_url(kind, tmp_path):
    (path := tmp_path / "file").write_bytes(b"content")
    parts = [getattr(getattr(vinotap, kind)(source), kind) for source in (b"content", path, str(path), "HTTP://a/b")]
    assert [(part.data, part.url) for part in parts] == [(b"content", "")] * 3 + [(b"", "HTTP://a/b")]


def test_a_document_is_named_after_its_file_and_not_its_folder(tmp_path):
    (path := tmp_path / "report.pdf").touch()
    named = vinotap.document(path), vinotap.document(path, name=""), vinotap.document("data:,a/b")
    assert [part.document.name for part in named] == ["report.pdf", "", ""]


@KINDS
def test_chats_about_one_file_share_a_replica(kind):
    def key(content, question):
        return _calls.affinity_key(None, chat(getattr(vinotap, kind)(bytes(999) + content), question))

    assert key(b"one", "Who?") == key(b"one", "Why?") != key(b"two", "Who?")


@KINDS
def test_a_data_uri_does_not_count_as_text(kind):
    def measure(request):
        limits.require_size(
            request.SerializeToString(), request.DESCRIPTOR, SimpleNamespace(max_values=99, max_text_mb=1)
        )

    measure(chat(getattr(vinotap, kind)(uri := "data:," + "a" * 2 * limits.MIB)))
    with pytest.raises(vinotap.VinotapError, match="max-text-mb"):
        measure(chat(uri))
