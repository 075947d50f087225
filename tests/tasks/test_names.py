"""Which model, and which suffix, a name asks for. No model is loaded."""

import pytest

from tests.support.models import new_metrics
from vinotap_service.config.sources import read_settings
from vinotap_service.errors import Reason, RequestError
from vinotap_service.host.registry import Host

HUB, QUANT, FILE = "unsloth/X-GGUF", "unsloth/X-GGUF:Q4_K_M", "./models/x.Q8_0.gguf"


def finder(*models, **flags):
    host = Host(read_settings("serve", flags, models), new_metrics(), None)

    def find(name):
        model, suffix = host.find(name)
        return model.name, suffix

    return find


def reason_of(find, name):
    with pytest.raises(RequestError) as caught:
        find(name)
    return caught.value.reason


@pytest.mark.parametrize("name", [HUB, QUANT, FILE])
def test_a_name_may_hold_a_colon_or_be_a_file(name):
    find = finder(HUB, QUANT, FILE, adapter="sql=x")
    for suffix in ("", ":entropy", ":rank12", ":sql", ":sql:entropy", ":entropy:sql"):
        assert find(name + suffix) == find(f"{name}{suffix}:latest") == (name, suffix)


def test_another_quantization_is_not_found():
    find = finder(HUB, QUANT)
    assert {reason_of(find, name) for name in (f"{HUB}:Q8_0", f"{QUANT}:sql", f"{HUB}:Q4")} == {Reason.MODEL_NOT_FOUND}


def test_a_lone_model_takes_any_name_with_its_suffixes():
    assert finder(QUANT)(f"{QUANT}:anything") == (QUANT, "")
    find = finder(QUANT, adapter="sql=x,latest2=y")
    assert [find(name)[1] for name in ("llama3:8b", HUB, "any:sql", ":sql", "a:latest2:entropy")] == [
        *("", "", ":sql", ":sql", ":latest2:entropy")
    ]


def test_a_misspelled_adapter_never_gets_the_base_model():
    find = finder(QUANT, adapter="sql=x,chat=y")
    for name in (f"{QUANT}:sq1", f"{QUANT}:sq1:entropy", ":sq1", "sql", "sql:latest", "any:sql:8b"):
        with pytest.raises(RequestError, match=f"served: {QUANT}, {QUANT}:sql, {QUANT}:chat"):
            find(name)
    assert reason_of(find, f"{QUANT}:sql:chat") is Reason.INVALID_VALUE
