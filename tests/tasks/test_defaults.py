import pytest

from vinotap.v1.error_pb2 import ErrorReason
from vinotap_service.config.schema import SamplingOptions
from vinotap_service.engine.sampling import Sampling
from vinotap_service.errors import Reason
from vinotap_service.tasks.generate.defaults import for_request, from_generation_config, layered, to_sampling


def resolve(request, flags, model):
    return layered(SamplingOptions(**request), layered(SamplingOptions(**flags), from_generation_config(model)))


def test_each_value_comes_from_the_highest_layer_that_has_it():
    model = {"top_k": 1, "top_p": 0.1, "min_p": 0.1, "max_new_tokens": 7, "max_length": 20}
    options = resolve({"top_k": 0}, {"top_k": 2, "top_p": 0.2}, model)
    assert to_sampling(options, {}, None) == Sampling(temperature=1, top_k=0, top_p=0.2, min_p=0.1)
    assert options.max_tokens == 7


def test_with_nothing_set_it_samples_at_temperature_one_without_end():
    options = resolve({}, {}, {"eos_token_id": 2})
    assert (to_sampling(options, {}, None), options.max_tokens) == (Sampling(temperature=1), None)


@pytest.mark.parametrize(
    ("asked", "flags", "model", "temperature"),
    [
        ({}, {}, {"do_sample": False, "temperature": 0.6}, 0),
        ({"do_sample": False, "temperature": 0.8}, {}, {}, 0),
        ({"temperature": 0.8}, {}, {"do_sample": False}, 0.8),
        ({"do_sample": True}, {}, {"do_sample": False, "temperature": 0.6}, 0.6),
        ({"do_sample": True}, {"temperature": 0}, {}, 1),
        ({"do_sample": True, "temperature": 0}, {}, {}, 0),
        ({}, {"temperature": 0}, {"do_sample": True, "temperature": 0.6}, 0),
    ],
)
def test_do_sample_and_temperature(asked, flags, model, temperature):
    assert to_sampling(resolve(asked, flags, model), {}, None).temperature == temperature


@pytest.mark.parametrize(
    ("asked", "defaults", "temperature"),
    [({}, {}, 0.2), ({"temperature": 1}, {}, 1), ({}, {"temperature": 0.7}, 0.7), ({}, {"do_sample": False}, 0)],
)
def test_tools_lower_only_a_temperature_that_nobody_set(asked, defaults, temperature):
    options = for_request(SamplingOptions(**asked), SamplingOptions(**defaults), has_tools=True)
    assert to_sampling(options, {}, None).temperature == temperature


def test_a_bad_value_in_the_generation_config_is_reported_and_left_out(caplog):
    assert from_generation_config({"top_p": 7, "temperature": "hot", "top_k": 5}) == SamplingOptions(top_k=5)
    assert "top_p" in caplog.text


def test_the_reasons_are_those_of_the_contract():
    assert {f"ERROR_REASON_{reason.name}" for reason in Reason} == set(ErrorReason.keys()[1:])
