"""What the operator chooses about a model and its runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class ModelOptions:
    model: str
    cache_dir: Path
    revision: str | None = None
    weights: str = "int8"
    max_context: int | None = None
    engine: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    threads: int | None = None
    kv_cache_mb: int | None = None
    trust_remote_code: bool = False
    ov_config: Mapping[str, str] = field(default_factory=dict)
