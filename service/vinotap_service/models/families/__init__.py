"""One file for each kind of model: how it cuts images, embeds its inputs, and what its graph needs repaired.

A Tiler runs in a process without OpenVINO, and a family in one without transformers, so import both locally.
"""

from vinotap_service.errors import StartupError
from vinotap_service.models.families.gemma4 import Gemma4
from vinotap_service.models.families.lfm2 import Lfm2
from vinotap_service.models.families.smolvlm import SmolVlm
from vinotap_service.models.families.text import TextFamily, VisionFamily
from vinotap_service.models.store.folder import ModelFolder

PAGED_FAMILIES = {name: family for family in (TextFamily, Lfm2, SmolVlm, Gemma4) for name in family.model_types}


def family_of(folder: ModelFolder) -> type[TextFamily]:
    """For a model that only the fallback can run, the base that tells how it is exported."""
    if folder.model_type in PAGED_FAMILIES:
        return PAGED_FAMILIES[folder.model_type]
    if "vision_config" in folder.config and folder.has_architecture("ForConditionalGeneration", "ForCausalLM"):
        return VisionFamily
    if folder.has_architecture("ForCausalLM", "LMHeadModel"):
        return TextFamily
    raise StartupError(
        f"{folder.name} is of the unsupported type {folder.model_type}; "
        f"choose a causal language or vision-language model, best one of {', '.join(PAGED_FAMILIES)}."
    )
