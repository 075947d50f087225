import pytest

from tests.support import settings_page
from vinotap_service.cli.main import parse
from vinotap_service.config.flags import FLAGS, flag_name
from vinotap_service.config.sources import read_settings
from vinotap_service.errors import StartupError


def settings_of(*words):
    arguments, given = parse(list(words))
    return read_settings(arguments.command, given, getattr(arguments, "models", ()))


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    for name, value in {"TOP_K": "1", "MAX_N": "3", "THREADS": "", "DO_SAMPLE": "False"}.items():
        monkeypatch.setenv(f"VINOTAP_{name}", value)
    [model] = (settings := settings_of("serve", "--top-k", "2")).models
    found = model.sampling.top_k, settings.limits.max_n, model.options.threads, model.sampling.do_sample
    assert found == (2, 3, None, False)


def test_lists_repeat_or_take_commas():
    flags = "--cors-origin", "null", "--cors-origin", "*,https://A.example/", "--api-key", 'a"[b operator'
    security = settings_of("serve", *flags).security
    assert (security.cors_origin, security.api_key) == (("null", "*", "https://a.example"), ('a"[b operator',))


def test_each_model_is_served_under_its_own_name_and_model_name_renames_the_first():
    models = settings_of("serve", "a/one", "--model-name", "first", "b/two", "--idle-unload", "5m").models
    assert [(one.name, one.options.model, one.serving.idle_unload) for one in models] == [
        ("first", "a/one", 300),
        ("b/two", "b/two", 300),
    ]
    with pytest.raises(StartupError, match="two models"):
        settings_of("serve", "a/one", "a/one")


def test_the_default_limits():
    limits = read_settings("serve", {}).limits
    assert (limits.max_requests, limits.max_request_mb, limits.max_images) == (32, 64, 16)
    assert (limits.max_image_megapixels, limits.max_messages, limits.max_json_depth) == (128, 4096, 64)
    assert (limits.max_stop_strings, limits.max_n, limits.progress_timeout) == (64, 16, 600)


@pytest.mark.parametrize("text", ["A=1, B=YES", '{"A": 1, "B": true}'])
def test_openvino_properties(text):
    assert read_settings("serve", {"ov_config": text}).models[0].options.ov_config == {"A": "1", "B": "YES"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("http_port", "70000"),
        ("threads", "1.5"),
        ("temperature", "nan"),
        ("weights", "int3"),
        ("top_p", "2"),
        ("idle_unload", "soon"),
        ("reasoning_budgets", "1,2"),
        ("speculation", "perhaps"),
        ("device", "TPU"),
        ("ov_config", "A"),
        ("cors_origin", "app.example"),
        ("allow_image_host", "http://photos.test"),
        ("allow_image_host", "photos.test:80"),
    ],
)
def test_a_bad_value_names_its_flag_or_variable(name, text, monkeypatch):
    with pytest.raises(StartupError, match=f"{flag_name(name)} must be"):
        read_settings("serve", {name: text})
    monkeypatch.setenv(f"VINOTAP_{name.upper()}", text)
    with pytest.raises(StartupError, match=f"VINOTAP_{name.upper()} must be"):
        read_settings("serve", {})


def test_every_flag_is_in_the_manual_as_the_schema_has_it():
    manual = settings_page.PATH.read_text()
    assert [name for name in FLAGS if f"`{flag_name(name)}`" not in manual] == []
    assert manual == settings_page.render(), "run `make docs`"


def test_help_is_grouped_and_names_its_values(capsys):
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    text = capsys.readouterr().out
    assert all(line in text for line in ("\nNetwork:", "\nLimits:", "--http-port PORT", "--idle-unload TIME"))
    assert " X " not in text
