"""What a loaded model can do. Tasks ask for these, and never for the kind of runner."""

import enum
from dataclasses import dataclass


class Capability(enum.Enum):
    GENERATE = enum.auto()
    BATCHING = enum.auto()  # several requests in a step, with a prefix cache
    LOOKAHEAD = enum.auto()
    SCORE_PROMPT = enum.auto()
    IMAGES = enum.auto()
    LOW_DETAIL = enum.auto()
    CHAT = enum.auto()
    INFILL = enum.auto()
    THINKING = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageTokens:
    """How images appear in a prompt."""

    marker: str = ""  # what the chat template writes for an image; "" means the placeholder token's own text
    placeholder: int  # the token that an image's embeddings replace
    indivisible: bool = False  # a tile's tokens attend to each other both ways, so they must share a step


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """What a worker tells the service about the model that it has loaded."""

    capabilities: frozenset[Capability] = frozenset()
    image_tokens: ImageTokens | None = None
    vocabulary_size: int  # the width of the logits
    context_length: int
    dimensions: int = 0  # of an embedding
    blocks: int = 0
    cache_bytes: int = 0
    engine: str
    device: str
    devices: list[str]  # all that are present
    precision: str
    kernels: str  # "openvino", or "native" and the instruction set
    weights: str
    parameters: int
    size_bytes: int
    digest: str
