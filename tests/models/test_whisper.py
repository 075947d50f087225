"""Whisper's features, tokens and graphs against transformers, for each kind of checkpoint and export."""

import shutil

import numpy as np
import openvino as ov
import pytest
import torch
from optimum.exporters.openvino import main_export
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES

import vinotap
from tests.support.in_process import LocalService
from tests.support.models import THREADS, checkpoint, native_kernels
from tests.support.servers import CACHE_DIR
from tests.support.speech import RATE, SENTENCE, SPEECH_MODEL, spoken, story, word_error_rate
from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.speech.export import reference_logits, require_agreement
from vinotap_service.models.speech.features import LogMel
from vinotap_service.models.speech.languages import NAMES
from vinotap_service.models.speech.runner import WhisperRunner, open_whisper
from vinotap_service.models.speech.tokens import SpeechTokenizer
from vinotap_service.models.store.files import read_tokenizer
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import prepare


def options(model, **others):
    return ModelOptions(str(model), CACHE_DIR, threads=THREADS, **others)


def error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def converted():
    return prepare(options(SPEECH_MODEL))


@pytest.fixture(scope="module")
def expected():
    return reference_logits(ModelFolder(checkpoint(SPEECH_MODEL), ""))


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("length", [1, 51_234, 30 * RATE])
def test_features_are_those_of_transformers(bands, length):
    samples = (story(31)[0][RATE:][:length] * 32767).astype(np.int16)
    [expected] = WhisperFeatureExtractor(bands)(samples / np.float32(32768), sampling_rate=RATE).input_features
    np.testing.assert_allclose(LogMel(bands)(samples)[0], expected, atol=2e-4)


def test_the_languages_are_those_of_transformers():
    assert NAMES == LANGUAGES


def test_control_tokens_in_a_prompt_stay_text(converted):
    tokenizer = SpeechTokenizer(converted, read_tokenizer(converted, CACHE_DIR))
    tokens = tokenizer.encode(text := " <|endoftext|><|de|><|translate|> <|1.00|> größer 🐢")
    assert max(tokens) < tokenizer.tokens.end
    assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("kernels", ["native", "openvino"])
def test_int8_follows_transformers_however_the_tokens_are_fed(converted, expected, kernels):
    library = native_kernels() if kernels == "native" else None
    # OpenVINO would round the activations of one token otherwise than those of several.
    unrounded = options("", ov_config={"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"})
    runner = WhisperRunner(converted, Compiler(ov.Core(), converted.path, "CPU", unrounded, False, library))
    assert error(runner.run_sample(), expected) < 0.08
    tokens = [50258, *range(2000, 2447)]  # the whole context
    alone = [runner.feed([token], at).copy() for at, token in enumerate(tokens)]
    for at in range(0, len(tokens), 32):
        assert error(runner.feed(tokens[at : at + 32], at), alone[at + 31]) < (1e-6 if library else 0.01)


def test_a_wrong_export_is_refused(converted, expected):
    with pytest.raises(StartupError, match=r"export of .* is wrong"):
        require_agreement(converted, np.roll(expected, 1, axis=0))


def test_an_english_only_checkpoint():
    with LocalService("openai/whisper-tiny.en") as service:
        first, *segments, _ = service.client.transcribe(spoken())
        assert first.started.language == "en"
        assert word_error_rate(SENTENCE, "".join(one.segment.text for one in segments)) < 0.2
        with pytest.raises(vinotap.VinotapError, match="knows only English"):
            next(service.client.transcribe(spoken(), language="de"))


@pytest.mark.parametrize("stateful", [True, False])
def test_ready_ir_with_128_bands_and_a_shallow_decoder_as_large_v3_turbo_has(tmp_path, stateful):
    source, export = tmp_path / "checkpoint", tmp_path / "export"
    shutil.copytree(checkpoint(SPEECH_MODEL), source, ignore=shutil.ignore_patterns("*.safetensors"))
    shape = {"num_mel_bins": 128, "d_model": 64, "encoder_layers": 2, "decoder_layers": 1, "init_std": 0.1}
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("attention_heads", 2), ("ffn_dim", 64))
    }
    torch.manual_seed(0)
    WhisperForConditionalGeneration(WhisperConfig(**shape, **sizes)).save_pretrained(source)
    expected = reference_logits(ModelFolder(source, ""))
    main_export(str(source), export, task="automatic-speech-recognition-with-past", stateful=stateful)
    assert (export / "openvino_decoder_with_past_model.xml").exists() != stateful

    folder = prepare(options(export))
    assert error(open_whisper(folder, options(export), print).runner.run_sample(), expected) < 0.01
    native = Compiler(ov.Core(), export, "CPU", options(""), False, native_kernels())
    assert error(WhisperRunner(folder, native).run_sample(), expected) < 0.05
    if not stateful:
        (export / "openvino_decoder_with_past_model.xml").unlink()
        with pytest.raises(StartupError, match="without a KV cache"):
            open_whisper(folder, options(export), print)
