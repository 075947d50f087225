"""The pieces of text, as tokens, that a model's int4 weights are calibrated on."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vinotap_service.engine.cache.group import CacheSpec
from vinotap_service.engine.core import Engine
from vinotap_service.engine.job import Prompt
from vinotap_service.engine.scheduler import SchedulerConfig
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.runtime.cache_sizes import CacheShape
from vinotap_service.models.runtime.compiler import Compiler
from vinotap_service.models.runtime.runner import PagedRunner
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.quantization import corpus
from vinotap_service.models.variants.adapters import Adapters

_PIECES = 32
_MOST_GIVEN_PIECES = 64  # they need no writing, which takes longer than reading


def given_pieces(folder: ModelFolder, text: str) -> list[list[int]]:
    tokens = folder.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return corpus.cut(tokens, _start(folder), _length(folder), _MOST_GIVEN_PIECES)


def written_tokens(folder: ModelFolder) -> int:
    return _PIECES * _length(folder)


def written_pieces(
    folder: ModelFolder, family: TextFamily, compiler: Compiler, graph: Path, advance: Callable[[int], None]
) -> list[list[int]]:
    """Half are answers to tasks, and half free writing."""
    length, prompts = _length(folder), []
    for task, word in corpus.openings()[: _PIECES // 2]:
        prompts += [_asked(folder, task), _plain(folder, word)]

    def size_cache(shape: CacheShape) -> tuple[int, list[CacheSpec]]:
        # Room for all pieces at once, or for as many as half of the free memory holds.
        room = compiler.free_memory(graph.with_suffix(".bin").stat().st_size) // 2
        each = -(-length // shape.block_size)
        caches = (shape.groups(count * each, 2 * count) for count in range(_PIECES, 0, -1))
        groups = next((one for one in caches if shape.bytes_of(one) <= room), shape.groups(each))
        return length, groups

    runner = PagedRunner(
        family, compiler, folder.context_length(written_tokens(folder)), size_cache, Adapters({}), graph
    )
    engine = Engine(runner, runner.scheduler_config(SchedulerConfig(speculation=False)), tile_cache_bytes=0)
    return [one.tokens for one in corpus.continued(engine, [Prompt(one[:length]) for one in prompts], length, advance)]


def _length(folder: ModelFolder) -> int:
    return folder.context_length(corpus.PIECE_TOKENS)


def _start(folder: ModelFolder) -> list[int]:
    """The BOS token, if the tokenizer begins a text with it."""
    return [token for token in folder.tokenizer.encode("")[:1] if token == folder.tokenizer.bos_token_id]


def _plain(folder: ModelFolder, text: str) -> list[int]:
    tokens: list[int] = folder.tokenizer.encode(text, add_special_tokens=False)
    return _start(folder) + tokens


def _asked(folder: ModelFolder, task: str) -> list[int]:
    """In the model's chat template, if it has one that works. Some take a text only as a list of parts."""
    for content in (task, [{"type": "text", "text": task}]) if folder.chat_template else ():
        with suppress(Exception):  # a template is a program, and may raise anything
            text = folder.tokenizer.apply_chat_template(
                [{"role": "user", "content": content}],
                chat_template=folder.chat_template,
                add_generation_prompt=True,
                tokenize=False,
            )
            if task in text:
                return list(folder.tokenizer.encode(text, add_special_tokens=False))
    return _plain(folder, task)
