import pytest

from vinotap_service.config.sources import read_arguments, read_settings
from vinotap_service.errors import StartupError

FILE = """
# Für alle
http-port = 9000
top_k = 1
top_p = 0.1
min_p = 0.1
temperature = 0.1

[[models]]
name = "chat"
aliases = ["gpt-4o", "default"]
source = "./models/chat"
chat_template = "chat.jinja"
top_p = 0.2
min_p = 0.2
temperature = 0.2
ov_config = { A = true }

[[models]]
source = "team/vision"
preload = false
idle_unload = "5m"
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *models, command="serve", encoding="utf-8", newline="\n", **flags):
        (tmp_path / "v.toml").write_text(content, encoding, newline=newline)
        return read_settings(command, {"config": str(tmp_path / "v.toml"), **flags}, models)

    return read


def test_models_have_their_own_names_and_settings_and_paths_are_relative_to_the_file(read, tmp_path):
    chat, vision = (settings := read(FILE)).models
    assert (settings.network.http_port, chat.name, chat.aliases) == (9000, "chat", ("gpt-4o", "default"))
    assert (chat.options.model, chat.chat.chat_template) == (f"{tmp_path}/models/chat", tmp_path / "chat.jinja")
    assert (chat.options.ov_config, vision.options.ov_config) == ({"A": "YES"}, {})
    assert (vision.name, vision.serving.preload, vision.serving.idle_unload) == ("team/vision", False, 300)
    assert (chat.sampling.top_p, vision.sampling.top_p) == (0.2, 0.1)


def test_a_flag_beats_a_variable_which_beats_a_models_table_which_beats_the_top(read, monkeypatch):
    monkeypatch.setenv("VINOTAP_MIN_P", "0.3")
    monkeypatch.setenv("VINOTAP_TEMPERATURE", "0.3")
    sampling = read(FILE, temperature="0.4").models[0].sampling
    assert (sampling.top_k, sampling.top_p, sampling.min_p, sampling.temperature) == (1, 0.2, 0.3, 0.4)


def test_models_on_the_command_line_replace_the_files_and_keep_their_tables(read):
    models = read(FILE, "other/one", "chat").models
    assert [(one.name, one.sampling.top_p) for one in models] == [("other/one", 0.1), ("chat", 0.2)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_reads_the_same_however_an_editor_saved_it(read, encoding, newline):
    assert read(FILE, encoding=encoding, newline=newline) == read(FILE)


@pytest.mark.parametrize("command", ["serve", "gateway"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("top_p = 2", "top_p must be from 0 to 1, not '2'"),
        ("threads = true", "threads must be a valid integer"),
        ("threads = [1]", "threads must be a valid integer"),
        ("host = {a = 1}", "host must be a valid string"),
        ("cache_dir = ['a']", "cache_dir must be a path"),
        ("host = ''", "host must be a value"),
        ("model = {a = 1}", "model must be"),
        ("tempreature = 1", "tempreature is not a setting; did you mean temperature?"),
        ("[limits]\nmax_n = 1", "limits is not a setting"),
        ("top_k = 1\ntop-k = 2", "top-k is given twice"),
        ("api_key = ['two words']\nstore = 'ftp://secret'", "store must be a URL such as redis://host:6379/0."),
        ("top_p = ", "not valid TOML: Invalid value (at "),
        ("models = ['a']", "models must be tables"),
        ("[models]\nname = 'a'", "models must be tables"),
        ("[[models]]\ntop_k = 1", "models[0].source must be a hub id or a folder"),
        ("[[models]]\nname = ['a']", "models[0].name must be"),
        ("[[models]]\nname = 'a'\n[[models]]\nname = 'b'\nweights = 'int3'", "models[1].weights must be 'int8'"),
        ("[[models]]\nname = 'a'\nhttp_port = 1", "models[0].http_port is not a setting here; it applies to all"),
        ("aliases = ['a']", "aliases is not a setting here; put it under a [[models]]"),
        ("[[models]]\nname = 'a'\n[[models]]\nname = 'b'\naliases = ['a']", "models[1].aliases gives 'a' to two"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_file_the_key_and_the_cause(read, tmp_path, content, words, command):
    with pytest.raises(StartupError) as caught:
        read(content, command=command, top_p="0.5")
    [line] = str(caught.value).splitlines()
    assert line.startswith(str(tmp_path / "v.toml"))
    assert words in line


def test_a_file_that_cannot_be_read_is_named(read, tmp_path):
    with pytest.raises(StartupError, match=r"absent\.toml.*No such file"):
        read_settings("serve", {"config": str(tmp_path / "absent.toml")})
    with pytest.raises(StartupError, match=r"v\.toml.*UTF-8"):
        read(FILE, encoding="cp1252")


def test_rays_arguments_beat_variables_and_may_hold_models(monkeypatch):
    monkeypatch.setenv("VINOTAP_MAX_N", "3")
    monkeypatch.setenv("VINOTAP_STORE", "redis://elsewhere")
    for models in ({"model": ["a", "b"]}, {"models": [{"source": "a"}, {"name": "b", "source": "c"}]}):
        settings = read_arguments({"max-n": 2, **models})
        assert ([one.name for one in settings.models], settings.limits.max_n) == (["a", "b"], 2)
        assert settings.conversations.store == "redis://elsewhere"
