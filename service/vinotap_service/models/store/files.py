"""What serving needs from a model's folder, as plain data, so that no process that stays imports transformers."""

import json
import logging
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.store.entries import CacheError, build_once, entry_name, stamp
from vinotap_service.models.store.folder import SMALL_FILES, ModelFolder
from vinotap_service.models.tasks import Task, task_of
from vinotap_service.resources import MIB

log = logging.getLogger(__name__)

_RECORD = "record.json"
_RECORD_VERSION = 2  # raise it when `_describe` gives something else for the same files


@dataclass(frozen=True, slots=True)
class TokenizerSpec:
    """The tokenizer as transformers sets it up, which can differ from its tokenizer.json."""

    definition: str  # for tokenizers.Tokenizer.from_str
    special_tokens: dict[str, Any]
    chat_template: str | None
    end_tokens: list[int]


@dataclass(frozen=True, slots=True)
class ModelFiles:
    folder: ModelFolder
    tokenizer: TokenizerSpec
    variants: dict[str, Path] = field(default_factory=dict)  # the graph of each
    rank_figures: dict[int, dict[str, float]] = field(default_factory=dict)
    adapters: dict[str, Path] = field(default_factory=dict)  # the folder of each
    draft: ModelFolder | None = None

    @property
    def task(self) -> Task:
        return task_of(self.folder)

    @property
    def weight_bytes(self) -> int:
        folders = filter(None, (self.folder, self.draft))
        graphs = [*(graph for one in folders for graph in one.files("openvino_*model.xml")), *self.variants.values()]
        adapters = [file for folder in self.adapters.values() for file in folder.glob("adapter_model.safetensors")]
        files = [*(graph.with_suffix(".bin") for graph in graphs), *adapters]
        return sum(file.stat().st_size for file in files if file.exists())

    def estimated_bytes(self, options: ModelOptions) -> int:
        """Until it has been loaded once. Up to 512 MiB of weights are held three times, for quicker steps."""
        if self.task is not Task.GENERATE:
            return 3 * self.weight_bytes + 150 * MIB
        cache = options.kv_cache_mb * MIB if options.kv_cache_mb else _usual_cache_bytes(self.folder, options)
        cache += _usual_cache_bytes(self.draft, options) if self.draft else 0
        return self.weight_bytes + 2 * min(self.weight_bytes, 512 * MIB) + cache + 150 * MIB


def _usual_cache_bytes(folder: ModelFolder, options: ModelOptions) -> int:
    config, tokens = folder.text_config, min(folder.context_length(options.max_context), 32_768)
    heads = config.get("num_attention_heads", 1)
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // heads
    token_bytes = 4 * config.get("num_hidden_layers", 0) * (config.get("num_key_value_heads") or heads) * head_size
    return int(max(tokens * token_bytes, 256 * MIB))


def read_tokenizer(folder: ModelFolder, cache_dir: Path) -> TokenizerSpec:
    """Imports transformers only the first time."""
    stamps = [(file.name, *stamp(file)) for file in folder.files(*SMALL_FILES)]
    identity = str(folder.path), stamps, folder.trusted, version("transformers"), version("tokenizers")
    entry = cache_dir / "tokenizers" / entry_name(folder.name, *identity, _RECORD_VERSION)

    def write(target: Path) -> None:
        (target / _RECORD).write_text(json.dumps(asdict(_describe(folder))))

    try:
        build_once(entry, write, owner=folder.path)
    except CacheError as error:
        log.warning("The tokenizer is not cached. %s", error)
        return _describe(folder)
    return TokenizerSpec(**json.loads((entry / _RECORD).read_bytes()))


def _describe(shared: ModelFolder) -> TokenizerSpec:
    folder = ModelFolder(shared.path, shared.name, shared.trusted)  # the shared one must stay free of transformers
    tokenizer, ends = folder.tokenizer, sorted(folder.end_tokens)
    return TokenizerSpec(tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, folder.chat_template, ends)
