"""GGUF as MODEL: by a file's path, and by `hub-id:QUANT`."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import gguf_files
from tests.support.hub import mock_hub
from tests.support.models import PROSE, TEXT_MODEL, checkpoint
from tests.support.servers import Server, run_vinotap
from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.store import catalog
from vinotap_service.models.store.gguf.names import choose, split_quant
from vinotap_service.models.store.preparation import prepare

FILES = [
    *("README.md", "imatrix.gguf", "mmproj-m-F16.gguf", "mmproj-m-Q8_0.gguf", "m-BF16.gguf", "m.fp16.gguf"),
    *("m-IQ4_K_M.gguf", "m-Q4_K_M.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m_q5_k_s_imat.GGUF", "m-UD-Q2_K_XL.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q3_K_L/m-bf16.gguf"),
    *("a-Q6_K.gguf", "b-Q6_K.gguf", "m-Q5_0-00001-of-00002.gguf"),
]


def chosen(tag):
    return choose(*split_quant(f"hf.co/a/b:{tag}"), FILES)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("IQ4_K_M", ["m-IQ4_K_M.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("Q5_K_S", ["m_q5_k_s_imat.GGUF"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("UD-Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("Q3_K_L", ["Q3_K_L/m-bf16.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
        ("b-Q6_K.gguf", ["b-Q6_K.gguf"]),
    ],
)
def test_a_quant_names_one_model(tag, files):
    assert chosen(tag) == files


@pytest.mark.parametrize(
    ("tag", "advice"),
    [
        ("F16", "a/b has no F16 file; give a/b:QUANT with one of BF16, FP16, IQ4_K_M, .* a-Q6_K.gguf, b-Q6_K.gguf.$"),
        ("Q4_K", "has no Q4_K file"),
        ("", "holds GGUF files; give a/b:QUANT"),
        ("Q6_K", "several Q6_K files; .* a-Q6_K.gguf, b-Q6_K.gguf"),
        ("Q5_0", "lacks m-Q5_0-00002-of-00002.gguf"),
    ],
)
def test_any_other_quant_gets_the_choices(tag, advice):
    with pytest.raises(StartupError, match=advice):
        chosen(tag)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """The checkpoint in float32, its tokenizer, and a GGUF file of it in f16."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(TEXT_MODEL), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(TEXT_MODEL))
    file = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    yield model, tokenizer, gguf_files.write(file, *gguf_files.contents_of(model, tokenizer))
    file.unlink()


def assert_answers_chats(server, tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 100}
    reply = server.ready().http.post("/v1/chat/completions", json=body).json()
    [choice] = reply["choices"]
    assert ("Paris" in choice["message"]["content"], choice["finish_reason"]) == (True, "stop")
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert reply["usage"]["prompt_tokens"] == len(expected)


@pytest.mark.slow
def test_a_q8_0_file_answers_chats_and_keeps_the_perplexity(smollm, tmp_path):
    original, tokenizer, f16 = smollm
    gguf_files.llama_cpp("quantize", f16, file := tmp_path / "smol-Q8_0.gguf", "Q8_0", 1)
    with Server(file, "--cache-dir", tmp_path) as server:
        assert_answers_chats(server, tokenizer)
        body = {"model": str(file), "prompt": PROSE[:5000], "echo": True, "logprobs": 0, "max_tokens": 0}
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    logprobs, tokens = choice["logprobs"]["token_logprobs"], torch.tensor([tokenizer.encode(PROSE[:5000])])
    assert len(logprobs) == tokens.numel()
    with torch.no_grad():
        ratio = np.exp(-np.mean(logprobs[1:]) - original(tokens, labels=tokens).loss.item())
    print(f"On {len(logprobs)} tokens, perplexity is {ratio:.4f} times the checkpoint's")
    assert abs(ratio - 1) <= 0.02
    assert [one[:2] for one in catalog.stored_models(tmp_path)] == [(str(file), "int8")]
    catalog.remove(tmp_path, str(file))
    assert (catalog.stored_models(tmp_path), file.exists()) == ([], True)


@pytest.mark.slow
def test_a_split_q4_k_m_is_pulled_from_the_hub_once_answers_chats_and_is_removed(smollm, tmp_path):
    _, tokenizer, f16 = smollm
    (repository := tmp_path / "repository/Q4_K_M").mkdir(parents=True)
    gguf_files.llama_cpp("quantize", f16, whole := tmp_path / "whole.gguf", "Q4_K_M", 1)
    gguf_files.llama_cpp("gguf-split", "--split-max-tensors", 200, whole, repository / "smol-Q4_K_M")
    for name in ("smol-IQ4_K_M.gguf", "mmproj-smol-Q4_K_M.gguf"):
        (repository.parent / name).write_text("another file")
    with mock_hub(repository.parent, tmp_path) as hub:
        pulled = run_vinotap("pull", "test/model:Q4_K_M", **hub.variables)
        assert pulled.returncode == 0, pulled.stderr
        downloaded = {path.rpartition("/")[2] for path in hub.seen if "/resolve/" in path}
        assert downloaded == {"smol-Q4_K_M-00001-of-00002.gguf", "smol-Q4_K_M-00002-of-00002.gguf"}
        hub.seen.clear()
        again = prepare(ModelOptions("hf.co/test/model:q4_k_m", tmp_path / "cache"), pytest.fail)
        assert (str(again.path), hub.seen) == (pulled.stdout.strip(), [])
        with Server("test/model:Q4_K_M", **hub.variables) as server:
            assert_answers_chats(server, tokenizer)
    assert run_vinotap("list", **hub.variables).stdout.split()[5:8] == ["test/model:Q4_K_M", "int8", "main"]
    assert run_vinotap("rm", "test/model:q4_k_m", **hub.variables).stdout.endswith("hf cache rm model/test/model\n")
    assert {entry.parent.name for entry in tmp_path.glob("cache/*/*")} <= {"kernels"}  # which all models share
