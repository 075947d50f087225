"""Chat formats: how each family of models is shown its tools, and how it writes calls and thoughts."""

from vinotap_service.chat.formats import gemma, generic, hermes, lfm2, thoughts

# A model gets the first format that recognises its chat template.
FORMATS = (gemma.GemmaFormat(), lfm2.Lfm2Format(), hermes.HermesFormat(), generic.GenericFormat())

# These steer a model as control tokens do, though tokenizers such as Qwen's do not mark them as special.
STEERING_TAGS = frozenset(
    [tag for one in FORMATS for tag in (*one.tags, *one.prompt_tags)] + [*thoughts.THINK.tags, *thoughts.CHANNEL.tags]
)
