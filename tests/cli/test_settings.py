import pytest

from tests.support.needs import ROOT
from vinotap_service.cli.settings import FLAGS, flag_name, read_settings
from vinotap_service.errors import StartupError
from vinotap_service.limits import Limits


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset():
    variables = {"VINOTAP_TOP_K": "1", "VINOTAP_MAX_N": "3", "VINOTAP_THREADS": "", "VINOTAP_DO_SAMPLE": "False"}
    settings = read_settings("serve", {"top_k": "2"}, variables)
    assert (settings.top_k, settings.max_n, settings.threads, settings.do_sample) == (2, 3, None, False)


def test_the_default_limits():
    limits = read_settings("serve", {}, {}).part(Limits)
    assert (limits.max_requests, limits.max_request_mb, limits.max_images) == (32, 64, 16)
    assert (limits.max_image_megapixels, limits.max_messages, limits.max_json_depth) == (128, 4096, 64)
    assert (limits.max_stop_strings, limits.max_n, limits.progress_timeout) == (64, 16, 600)


@pytest.mark.parametrize("text", ["A=1, B=YES", '{"A": 1, "B": true}'])
def test_openvino_properties(text):
    assert read_settings("serve", {"ov_config": text}, {}).ov_config == {"A": "1", "B": "YES"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("http_port", "70000"),
        ("threads", "1.5"),
        ("temperature", "nan"),
        ("weights", "int3"),
        ("device", "TPU"),
        ("ov_config", "A"),
        ("cors_origin", "app.example"),
        ("allow_image_host", "http://photos.test"),
        ("allow_image_host", "photos.test:80"),
    ],
)
def test_a_bad_value_names_its_flag_or_variable(name, text):
    with pytest.raises(StartupError, match=f"{flag_name(name)} must be"):
        read_settings("serve", {name: text}, {})
    with pytest.raises(StartupError, match=f"VINOTAP_{name.upper()} must be"):
        read_settings("serve", {}, {f"VINOTAP_{name.upper()}": text})


def test_every_flag_is_in_the_manual():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [name for name in FLAGS if name != "model" and f"`{flag_name(name)}`" not in manual] == []
