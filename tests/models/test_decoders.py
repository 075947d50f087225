"""Each type of decoder, on tiny random weights, against transformers' logits."""

import pytest
from scipy.special import log_softmax

from tests.support import models
from tests.support.models import PROSE, only, run_jobs
from tests.support.needs import ROOT
from tests.support.parity import TOLERANCE, Model
from tests.support.tiny.decoders import LONG_ROPE_LIMIT, WINDOW
from vinotap_service.engine.job import Job, Prompt, Token
from vinotap_service.engine.sampling import Sampling

AS_EXPORTED = ["qwen2", "mistral", "starcoder2", "granite", "smollm3", "olmo2", "glm4", "phi3", "cohere2"]
EXPERTS = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "lfm2_moe", "granitemoehybrid", "qwen3_next"]
SLIDING = ["mistral", "starcoder2", "gpt_oss", "gemma3_text", "cohere2"]


@pytest.mark.parametrize("name", [*AS_EXPORTED, *EXPERTS, "gemma3_text", "lfm2"])
def test_a_type_matches_transformers_in_every_way(tiny, name):
    model = Model(tiny(name), engine="paged")
    assert model.served.engine._runner.cache_shape.window == WINDOW * (name in SLIDING)
    model.assert_matches_in_every_way(PROSE[:3000])


def test_a_type_that_no_code_names_is_batched(tiny):
    assert not [file for file in (ROOT / "service").rglob("*.py") if "cohere" in file.read_text().lower()]
    assert models.load(tiny("cohere2").export).runner.engine == "paged"


@pytest.mark.parametrize("engine", ["paged", "optimum"])
def test_long_rope_follows_each_sequences_own_length(tiny, engine):
    model = Model(tiny("phi3"), engine=engine)
    short, long = model.job(PROSE[:300]), model.job(PROSE[:3000])
    assert model.assert_matches(short, long) == [0, 0]

    # As in transformers' `generate`, a reply that passes the limit is computed again with the other factors.
    prompt = long.prompt.tokens[: LONG_ROPE_LIMIT - 3]
    [updates] = run_jobs(model.served.engine, Job(Prompt(prompt), Sampling(0), 8, top_logprobs=0))
    tokens = only(Token, updates)
    for index, token in enumerate(tokens):
        [logits] = model.expected([*prompt, *(one.id for one in tokens[:index])], 1)
        assert token.score.logprob == pytest.approx(log_softmax(logits)[token.id], abs=TOLERANCE)
    assert len(tokens) == 8


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        *((name, "int8") for name in (*EXPERTS, "qwen3_5_moe", "gpt_oss_mxfp4")),
        ("qwen3_moe", "int4"),
        ("gpt_oss", "int4"),
    ],
)
@pytest.mark.parametrize("kernels", ["openvino", "native"])
def test_experts_are_compressed_and_only_the_chosen_are_computed(tiny, name, weights, kernels):
    runner = models.load(tiny(name, weights).export, engine="paged", kernels=kernels).runner
    operations = runner._programs[""].compiled.get_runtime_model().get_ops()
    experts = [node for node in operations if node.get_rt_info()["layerType"].astype(str) == "GatherMatmul"]
    assert experts
    assert {node.get_input_element_type(1).bitwidth for node in experts} == {int(weights[-1])}
