"""Tiny embedding models of each kind, and each thing that their sentence-transformers files can ask for."""

import json
import shutil

import numpy as np
import pytest

from tests.support.encoders import TEXTS, cosines, logits_of, reference, reference_logits, vectors_of
from tests.support.in_process import LocalService
from tests.support.servers import run_vinotap
from tests.support.tiny import checkpoint_of, encoders
from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.encoders.modules import read_modules
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.tasks import Task, task_of

NATIVE = ["--kernels", "native"]
LEAST_COSINE = {
    "fp16": 0.9999,
    "int8": 0.99,
}  # of what differs between texts, which is harder to keep than whole vectors


def assert_same(found, wanted, weights="fp16"):
    """All vectors of a random model are much alike, so what they have in common is taken off first."""
    assert cosines(found, wanted).min() >= 0.995
    common = wanted.mean(axis=0)
    assert cosines(found - common, wanted - common).min() >= LEAST_COSINE[weights]
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), np.linalg.norm(wanted, axis=1), rtol=0.02)


def embed(service, texts=TEXTS, **options):
    return vectors_of(service.client.embed(texts, truncate=True, **options))


@pytest.mark.parametrize(
    ("name", "weights", "flags"),
    [
        ("xlm_roberta", "fp16", []),
        ("xlm_roberta", "int8", NATIVE),
        ("xlm_roberta", "int8", ["--kernels", "openvino"]),
        ("distilbert_dense", "int8", NATIVE),
        ("bert_prompted", "fp16", []),
        ("qwen3_embedding", "fp16", []),
        ("qwen3_embedding", "int8", [*NATIVE, "--step-tokens", "48"]),  # the long texts take several steps
    ],
)
def test_vectors_are_those_of_sentence_transformers(tiny, name, weights, flags):
    model = tiny(name, weights)
    wanted = reference(model.checkpoint).encode(TEXTS)
    with LocalService(model.export, *flags) as service:
        assert_same(embed(service), wanted, weights)
        assert_same(np.vstack([embed(service, one) for one in TEXTS]), wanted, weights)
        assert service.client.models()[0].context_length == encoders.LIMIT


@pytest.mark.parametrize("name", ["xlm_roberta", "distilbert_dense", "mpnet"])
def test_a_last_layer_that_computes_only_first_tokens_changes_no_bit_of_them(tiny, tmp_path, name):
    def vectors(*modes):
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": modes}))
        with LocalService(folder, *NATIVE) as service:
            return embed(service, normalize=False)

    path = (folder := shutil.copytree(tiny(name, "int8").export, tmp_path / name)) / "modules.json"
    path.write_text(json.dumps(json.loads(path.read_text())[:2]))
    first, both = vectors("cls"), vectors("cls", "mean")
    np.testing.assert_array_equal(first, np.hsplit(both, 2)[0])


@pytest.mark.parametrize("name", ["bert_prompted", "qwen3_embedding"])
def test_prompts(tiny, name):
    model, texts = tiny(name), TEXTS[1:]
    with LocalService(model.export) as service:
        for role, prompt in encoders.PROMPTS.items():
            wanted = reference(model.checkpoint).encode(texts, prompt=prompt)
            assert_same(embed(service, texts, prompt_name=role), wanted)


def test_a_cross_encoder_without_token_types(tiny):
    model = tiny("xlm_roberta_reranker")
    with LocalService(model.export) as service:
        for query in "What is a name?", TEXTS[-1]:
            found = logits_of(service.client.rerank(query, TEXTS[1:], truncate=True))
            wanted = reference_logits(model.checkpoint, query, TEXTS[1:])
            np.testing.assert_allclose(found, wanted, atol=0.02 * wanted.std())


def test_a_control_token_in_a_text_stays_text_in_a_unigram_vocabulary(tiny):
    with LocalService(tiny("xlm_roberta").export) as service:
        plain, spelled = (service.client.embed(text).prompt_tokens for text in ("a", "a</s>"))
    assert spelled - plain > 1


def test_a_model_without_its_pooling_files_needs_the_flag(tiny, tmp_path):
    folder = shutil.copytree(tiny("xlm_roberta").export, tmp_path / "bare")
    (folder / "modules.json").unlink()
    with pytest.raises(StartupError, match=r"has no modules\.json, so its pooling is unknown.*--pooling"):
        LocalService(folder).__enter__()
    with LocalService(folder, "--pooling", "cls") as service:
        assert_same(embed(service, normalize=True), reference(checkpoint_of("xlm_roberta")).encode(TEXTS))


def copy_of(name, tmp_path):
    return shutil.copytree(checkpoint_of(name), tmp_path / name, ignore=shutil.ignore_patterns("tokenizer.json"))


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("modules.json", lambda old: [*old, {"type": "x.LayerNorm", "path": "3"}], "Pooling, Dense, LayerNorm"),
        ("modules.json", lambda old: [{"type": "custom.Transformer", "path": ""}], "begins with the module custom"),
        ("modules.json", lambda old: {}, "Cannot read modules.json"),
        ("1_Pooling/config.json", lambda old: {"pooling_mode": "median"}, "pools by median"),
        ("2_Dense/config.json", lambda old: old | {"activation_function": "nn.GELU"}, "a dense layer with GELU"),
        ("config_sentence_transformers.json", lambda old: old | {"default_prompt_name": "x"}, "default prompt 'x'"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, file, change, words):
    path = (folder := copy_of("distilbert_dense", tmp_path)) / file
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(StartupError, match=words):
        read_modules(ModelFolder(folder, "m"), ModelOptions("m"))


@pytest.mark.slow
def test_a_type_that_cannot_be_exported_is_named(tmp_path):
    folder = shutil.copytree(checkpoint_of("bert_prompted"), tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"bert"', '"megatron-bert"'))
    result = run_vinotap("prepare", folder, VINOTAP_CACHE_DIR=tmp_path / "cache")
    assert "type megatron-bert, which the installed optimum-intel cannot export" in result.stderr


def test_files_as_an_editor_saves_them_give_the_same_modules(tmp_path):
    folder = copy_of("bert_prompted", tmp_path)
    clean = read_modules(ModelFolder(folder, "m"), ModelOptions("m"))
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert read_modules(ModelFolder(folder, "m"), ModelOptions("m")) == clean


def test_the_task_is_told_from_the_files(tmp_path):
    names = {"qwen3": Task.GENERATE, "qwen3_embedding": Task.EMBED, "xlm_roberta_reranker": Task.RERANK}
    assert {name: task_of(ModelFolder(checkpoint_of(name), name)) for name in names} == names
    path = copy_of("xlm_roberta_reranker", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"id2label": {"0": "no", "1": "yes"}}))
    with pytest.raises(StartupError, match="a classifier with 2 labels"):
        read_modules(ModelFolder(path.parent, "m"), ModelOptions("m"))
