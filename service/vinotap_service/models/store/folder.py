"""Reads what a model's folder says about the model."""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from vinotap_service.errors import StartupError, gist

# All but the weights: configurations, tokenizers, chat templates, and code, which runs only if it is trusted.
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_MODULE_FILES = ("[0-9]_*/config.json", "[0-9]_Dense/model.safetensors")  # of sentence-transformers
SMALL_FILES = ("*.json", "*.jinja", TOOL_TEMPLATE, "merges.txt", "vocab.txt", "*.model", "*.py", *_MODULE_FILES)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_LICENSE_TEXTS = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "COPYING*")
_MODEL_CARD = "README.md"
# Apart from SMALL_FILES, whose sizes and times name a cache entry.
LICENSE_FILES = (*_LICENSE_TEXTS, _MODEL_CARD)
_LONGEST_LICENSE = 64 * 1024  # it travels in every status message


class ModelFolder:
    """A transformers checkpoint or an OpenVINO export. It is never written to."""

    def __init__(self, path: Path, name: str, trusted: bool = False) -> None:
        self.path = path
        self.name = name  # as the operator gave it
        self.trusted = trusted  # whether its own code may run
        if not (path / "config.json").is_file():
            if (path / "adapter_config.json").is_file():
                raise StartupError(f"{name} is an adapter; give its base as MODEL, with --adapter NAME={name}.")
            raise StartupError(f"{name} has no config.json; give a transformers checkpoint or an OpenVINO export.")
        self.config = self.read_json("config.json")

    def read_json(self, filename: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        try:
            content = json.loads((self.path / filename).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {filename} of {self.name}: {gist(error)}; repair the file.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{filename} of {self.name} is not a JSON object; repair the file.")
        return content

    def require_tokenizer(self) -> None:
        # Without one, transformers makes up an empty tokenizer.
        if not any((self.path / name).is_file() for name in _TOKENIZER_FILES):
            raise StartupError(f"{self.name} has no tokenizer; save tokenizer.json beside its config.json.")

    def advice_on(self, error: BaseException) -> str:
        needs_trust = "trust_remote_code" in str(error) and not self.trusted
        return (
            f"{self.name} needs its own code to run; if you trust it, set --trust-remote-code." if needs_trust else ""
        )

    def files(self, *patterns: str) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern) if path.is_file()})

    def place_of(self, file: Path, target: Path) -> Path:
        """Where one of its files goes in a copy of the folder. Makes the subfolder."""
        (place := target / file.relative_to(self.path)).parent.mkdir(exist_ok=True)
        return place

    @property
    def is_exported(self) -> bool:
        return bool(self.files("openvino_*model.xml"))

    @property
    def has_experts(self) -> bool:
        return any(self.text_config.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts"))

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @cached_property
    def text_config(self) -> dict[str, Any]:
        return {**self.config, **self.config.get("text_config", {})}

    def has_architecture(self, *suffixes: str) -> bool:
        return any(str(name).endswith(suffixes) for name in self.config.get("architectures") or ())

    def context_length(self, limit: int | None) -> int:
        own = self.text_config.get("max_position_embeddings") or self.text_config.get("n_positions")
        if not (own or limit):
            raise StartupError(f"config.json of {self.name} gives no context; set --max-context.")
        return min(filter(None, (own, limit)))

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.path, local_files_only=True, trust_remote_code=self.trusted)
        except Exception as error:  # each file's parser has exceptions of its own
            raise StartupError(
                self.advice_on(error) or f"Cannot load the tokenizer of {self.name}: {gist(error)}; repair its files."
            ) from error

    @property
    def chat_template(self) -> str | None:
        """A vision model's template belongs to its processor, which older checkpoints keep in a file of its own."""
        template: str | dict[str, str] | None = self.read_json("chat_template.json").get("chat_template")
        if template is None or (self.path / "chat_template.jinja").exists():
            template = self.tokenizer.chat_template
        if not isinstance(template, dict):
            return template
        if "default" not in template or "tool_use" not in template:
            return template.get("default") or template.get("tool_use")
        # Hermes and Command R have a second template for chats with tools. Jinja drops a template's last newline.
        with_tools, plain = (template[name].removesuffix("\n") for name in ("tool_use", "default"))
        return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{plain}{{% endif %}}"

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Only the keys that the file has: transformers' own defaults, such as greedy decoding, are not the model's."""
        return {key: value for key, value in self.read_json("generation_config.json").items() if value is not None}

    @property
    def license(self) -> str:
        """The text of its licence file, else the name in its model card's front matter, else ""."""
        for file in self.files(*_LICENSE_TEXTS):
            if text := _opening_of(file).strip():
                return text
        front = re.match(r"\s*---\n(.*?)\n---", _opening_of(self.path / _MODEL_CARD), re.DOTALL)
        # The hub lists an unusual licence as "other", with its name in license_name.
        found = dict(
            re.findall(r"^(license|license_name):[\s\['\"-]*+([\w.+ -]++)(?!:)", front[1] if front else "", re.M)
        )
        return str(found.get("license_name") or found.get("license", "")).strip()

    def save_license(self, target: Path) -> None:
        if text := self.license:
            (target / "LICENSE").write_text(text, encoding="utf-8")

    @property
    def end_tokens(self) -> set[int]:
        ends = self.generation_config.get("eos_token_id", self.text_config.get("eos_token_id"))
        return {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}


def _opening_of(file: Path) -> str:
    """Empty for a file that is absent or is not text, such as LICENSE.pdf: a licence must not stop a model."""
    with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as stream:
        if "\0" not in (text := stream.read(_LONGEST_LICENSE)) and not text.startswith("%PDF"):
            return text
    return ""
