"""Reads a model's sentence-transformers files: what is done to a text before the transformer, and after it."""

import json
from dataclasses import dataclass, field
from typing import Any, NoReturn

from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError, gist
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.tasks import Task, task_of

# Each pooling mode, in the order in which they are joined, with its key in files from before version 5.4.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU")
_COUNTS_FROM_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet")  # their first position
_NO_LIMIT = 10**9  # a tokenizer without a limit states a huge one


@dataclass(frozen=True, slots=True)
class Dense:
    weights: str  # the file's path in the folder
    activation: str


@dataclass(frozen=True, slots=True)
class Modules:
    max_length: int
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""  # its name
    pooling: tuple[str, ...] = ()  # empty for a cross-encoder
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None  # to cut each vector to


def read_modules(folder: ModelFolder, options: ModelOptions) -> Modules:
    """Refuses what it cannot follow, since vectors that were made another way would look right."""
    transformer, model = map(folder.read_json, ("sentence_bert_config.json", "config_sentence_transformers.json"))
    if "message" in transformer.get("modality_config", ()):
        _refuse(folder, "puts its texts into a chat template")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name") or "") not in ("", *prompts):
        raise StartupError(f"{folder.name} lacks its default prompt {default!r}; repair its files.")
    after = _after_transformer(folder)
    return Modules(
        max_length=_max_length(folder, transformer.get("max_seq_length"), options.max_context),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=default,
        dimensions=model.get("truncate_dim"),
        **(_scoring(folder, after) if task_of(folder) is Task.RERANK else _embedding(folder, after, options.pooling)),
    )


def _after_transformer(folder: ModelFolder) -> list[tuple[str, str]]:
    """The kind and the folder of each module but the first."""
    try:
        listed = json.loads((folder.path / "modules.json").read_bytes())
        (kind, path), *rest = [(one["type"].rpartition(".")[2], one["path"]) for one in listed]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"Cannot read modules.json of {folder.name}: {gist(error)}; repair the file.") from None
    if kind != "Transformer" or path or not listed[0]["type"].startswith("sentence_transformers."):
        _refuse(folder, f"begins with the module {listed[0]['type']}" + f" in {path}" * bool(path))
    return [(kind, path) for kind, path in rest if kind != "Dropout"]


def _scoring(folder: ModelFolder, after: list[tuple[str, str]]) -> dict[str, Any]:
    if after or not folder.has_architecture("ForSequenceClassification"):
        _refuse(folder, "is a reranker without a classification head")
    if (labels := len(folder.config.get("id2label") or ()) or folder.config.get("num_labels", 2)) != 1:
        raise StartupError(f"{folder.name} is a classifier with {labels} labels; a reranker has one.")
    return {}


def _embedding(folder: ModelFolder, after: list[tuple[str, str]], given: str | None) -> dict[str, Any]:
    kinds = [kind for kind, _ in after]
    normalize = kinds[-1:] == ["Normalize"]
    if kinds and kinds != ["Pooling", *["Dense"] * kinds.count("Dense"), *["Normalize"] * normalize]:
        _refuse(folder, f"has the modules {', '.join(kinds)}")
    config = folder.read_json(f"{after[0][1]}/config.json") if after else {}
    if not (config or given):
        lacking = f"{after[0][1]}/config.json" if after else "modules.json"
        raise StartupError(
            f"{folder.name} has no {lacking}, so its pooling is unknown; copy its sentence-transformers files "
            "into its folder, or set --pooling."
        )
    modes = config.get("pooling_mode") or [mode for mode, key in _MODES.items() if config.get(key)] or "mean"
    modes = [modes] if isinstance(modes := given or modes, str) else modes
    if unknown := [mode for mode in modes if mode not in _MODES]:
        _refuse(folder, f"pools by {unknown[0]}")
    return {
        "pooling": tuple(modes),
        "pools_prompt": config.get("include_prompt", True),
        "dense": tuple(_dense(folder, path) for kind, path in after if kind == "Dense"),
        "normalize": normalize,
    }


def _dense(folder: ModelFolder, path: str) -> Dense:
    config, weights = folder.read_json(f"{path}/config.json"), f"{path}/model.safetensors"
    if not (config and (folder.path / weights).is_file()):
        raise StartupError(f"{folder.name} needs {path}/config.json and {weights}; save it again as safetensors.")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        _refuse(folder, f"has a dense layer with {'a residual' if activation in _ACTIVATIONS else activation}")
    return Dense(weights, activation)


def _max_length(folder: ModelFolder, stated: int | None, limit: int | None) -> int:
    config = folder.text_config
    stated = stated or folder.read_json("tokenizer_config.json").get("model_max_length")
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and folder.model_type in _COUNTS_FROM_PADDING:
        positions -= config.get("pad_token_id", 1) + 1
    if not (known := [int(one) for one in (stated, positions, limit) if one and 0 < one < _NO_LIMIT]):
        raise StartupError(f"The files of {folder.name} give no length limit; set --max-context.")
    return min(known)


def _refuse(folder: ModelFolder, why: str) -> NoReturn:
    raise StartupError(f"{folder.name} {why}, which is not supported; choose another model.")
