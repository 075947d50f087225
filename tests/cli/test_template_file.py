import pytest

from vinotap_service.errors import StartupError
from vinotap_service.host.fetching import read_template

SOURCE = "{% for m in messages %}é\n{{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_template_reads_the_same_however_an_editor_saved_it(tmp_path, encoding, newline):
    (tmp_path / "t").write_text(SOURCE, encoding, newline=newline)
    assert read_template(tmp_path / "t") == SOURCE


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"\n{% for %}", "line 2"), (b"", "never uses"), (SOURCE.encode("cp1252"), "UTF-8")],
)
def test_a_bad_template_stops_the_start(tmp_path, content, words):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(StartupError, match=words):
        read_template(tmp_path / "t")
