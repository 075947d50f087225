"""One file for each kind of model: how it cuts images, embeds its inputs, and what its graph needs repaired.

A Tiler runs in a process without OpenVINO, and a family in one without transformers, so import both locally.
"""

from vinotap_service.errors import StartupError
from vinotap_service.media.tiling import Tiler
from vinotap_service.models.families.deepseek import DeepSeek
from vinotap_service.models.families.gemma3_vision import Gemma3
from vinotap_service.models.families.gemma4 import Gemma4
from vinotap_service.models.families.gemma_text import Gemma2, Gemma3Text
from vinotap_service.models.families.granite_hybrid import GraniteHybrid
from vinotap_service.models.families.lfm2 import Lfm2
from vinotap_service.models.families.qwen2_5_vl import Qwen25Vl
from vinotap_service.models.families.qwen3_5 import Qwen35, Qwen35Text
from vinotap_service.models.families.qwen3_next import Qwen3Next
from vinotap_service.models.families.qwen3_vl import Qwen3Vl
from vinotap_service.models.families.smolvlm import SmolVlm
from vinotap_service.models.families.text import TextFamily
from vinotap_service.models.families.vision import VisionFamily
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.tasks import Task, task_of

# Only the models that need repairs or take images. Any other decoder is a TextFamily.
_TEXT = DeepSeek, Gemma2, Gemma3Text, GraniteHybrid, Lfm2, Qwen35Text, Qwen3Next
_VISION = Gemma3, Gemma4, Qwen25Vl, Qwen35, Qwen3Vl, SmolVlm
FAMILIES = {name: family for family in (*_TEXT, *_VISION) for name in family.model_types}


def family_of(folder: ModelFolder) -> type[TextFamily]:
    if family := FAMILIES.get(folder.model_type):
        if family.refusal:
            raise StartupError(f"{folder.name} is of the unsupported type {folder.model_type}: {family.refusal}.")
        return family
    if "vision_config" in folder.config and folder.has_architecture("ForConditionalGeneration", "ForCausalLM"):
        return VisionFamily
    if folder.has_architecture("ForCausalLM", "LMHeadModel") or task_of(folder) is Task.EMBED:
        return TextFamily
    raise StartupError(
        f"{folder.name} is of the unsupported type {folder.model_type}; "
        "choose a causal language model, a vision-language model, an embedding model, a cross-encoder or Whisper."
    )


def new_tiler(folder: ModelFolder) -> Tiler | None:
    return family_of(folder).new_tiler(folder)
