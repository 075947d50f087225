"""Texts to vectors."""

from dataclasses import dataclass

import numpy as np

from vinotap_service.engine.encoding import Text
from vinotap_service.engine.logprobs import Floats
from vinotap_service.errors import invalid, require_range
from vinotap_service.processes.threads import on_thread
from vinotap_service.tasks.encode.model import EncoderModel
from vinotap_service.tasks.encode.tokenizer import Prompt
from vinotap_service.tasks.meter import Meter

# Names that every model answers to, as in sentence-transformers: with the first of its prompts here, else its default.
_ROLES = {"query": ["query"], "document": ["document", "passage", "corpus"]}


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str = ""
    normalize: bool | None = None

    def check(self) -> None:
        if not self.inputs:
            raise invalid("inputs", "is empty")
        if [] in self.inputs:
            raise invalid(f"inputs[{self.inputs.index([])}]", "is an empty list of tokens")


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Floats
    truncated: list[bool]
    prompt_tokens: int


async def embed(request: EmbedRequest, model: EncoderModel, meter: Meter) -> Embeddings:
    if request.dimensions is not None:
        require_range("dimensions", request.dimensions, 1, model.card.dimensions)
    prompt, limit = _prompt(request.prompt_name, model), model.card.context_length
    tokenized = await model.tokenize([prompt.text + one for one in request.inputs if isinstance(one, str)], limit)
    texts, truncated = await on_thread(_assemble, request, tokenized, prompt, model)
    vectors = (await model.encode(texts, meter))[:, : request.dimensions]
    if model.modules.normalize if request.normalize is None else request.normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return Embeddings(vectors, truncated, sum(map(len, texts)))


def _prompt(name: str, model: EncoderModel) -> Prompt:
    own = model.modules.prompts
    if name and name not in own and name not in _ROLES:
        raise invalid("prompt_name", f"must be one of {', '.join(dict.fromkeys([*_ROLES, *own]))}")
    found = (one for one in _ROLES.get(name, [name]) if one in own)
    return model.tokenizer.prompts[next(found, model.modules.default_prompt)]


def _assemble(
    request: EmbedRequest, tokenized: list[list[int]], prompt: Prompt, model: EncoderModel
) -> tuple[list[Text], list[bool]]:
    template, of_texts, texts, truncated = model.tokenizer.single, iter(tokenized), [], []
    room = max(model.card.context_length - len(template), 0)
    for index, given in enumerate(request.inputs):
        if isinstance(given, str):
            tokens, prompt_length = (
                prompt.tokens + next(of_texts),
                prompt.length and prompt.length + len(template.before),
            )
        else:
            model.require_tokens(f"inputs[{index}]", given)
            tokens, prompt_length = _without(template.before, given, template.after), 0
        if len(tokens) > room and not (request.truncate and room):
            raise model.too_long(f"inputs[{index}]")
        if not (whole := [*template.before, *tokens[:room], *template.after]):
            raise invalid(f"inputs[{index}]", "is empty, and this model needs at least one token")
        texts.append(Text(np.array(whole, np.int32), prompt_length=prompt_length))
        truncated.append(len(tokens) > room)
    return texts, truncated


def _without(before: list[int], tokens: list[int], after: list[int]) -> list[int]:
    tokens = tokens[len(before) :] if tokens[: len(before)] == before else tokens
    return tokens[: -len(after)] if after and tokens[-len(after) :] == after else tokens
