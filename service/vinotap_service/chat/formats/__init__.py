"""Chat formats: how each family of models is shown its tools, and how it writes calls and thoughts."""

from vinotap_service.chat.formats import (
    gemma,
    generic,
    harmony,
    hermes,
    lfm2,
    llama3,
    mistral,
    qwen_xml,
    smollm2,
    smollm3,
    thoughts,
)

# A model gets the first format that recognises what its chat template renders.
FORMATS = (
    gemma.GemmaFormat(),
    harmony.HarmonyFormat(),
    lfm2.Lfm2Format(),
    llama3.Llama3Format(),
    mistral.MistralFormat(),
    mistral.MistralListFormat(),
    qwen_xml.QwenXmlFormat(),
    hermes.HermesFormat(),
    smollm3.SmolLm3Format(),
    smollm2.SmolLm2Format(),
    generic.GenericFormat(),
)

# These steer a model as control tokens do, though tokenizers such as Qwen's do not mark them as special.
STEERING_TAGS = frozenset(
    [tag for one in FORMATS for tag in (*one.tags, *one.prompt_tags)]
    + [tag for one in thoughts.COMMON for tag in one.tags]
)
