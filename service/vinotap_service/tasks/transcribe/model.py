"""A loaded speech model, as the service process sees it."""

from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.media.audio import import_decoders
from vinotap_service.models.speech.languages import NAMES, code_of
from vinotap_service.models.speech.tokens import SpeechTokenizer
from vinotap_service.processes.helpers import Remote
from vinotap_service.tasks.model import ModelParts, TaskModel

_LONGEST_TOKEN = 64  # characters, which bounds the text that is tokenized


class SpeechModel(TaskModel):
    def __init__(self, parts: ModelParts) -> None:
        super().__init__(parts)
        self.tokenizer = SpeechTokenizer(parts.files.folder, parts.files.tokenizer)
        self.helpers = parts.helpers.recordings
        self._decoders = Remote(self.helpers, import_decoders)  # a helper that holds nothing would end

    async def warm_up(self) -> None:
        await self._decoders.call(bool)

    def close(self) -> None:
        self._decoders.close()

    def language_code(self, language: str, field: str) -> str:
        """Empty if the language is to be detected."""
        known = self.tokenizer.tokens.languages
        if not language:
            return "" if known else "en"
        if (code := code_of(language)) in (known or ["en"]):
            return code
        if code not in NAMES:
            raise invalid(field, f'must be a code such as "de" or a name such as "german", not {language[:40]!r}')
        lack = f"does not know {NAMES[code].title()}" if known else "knows only English"
        raise RequestError(Reason.UNSUPPORTED, f"The model {self.card.id} {lack}.", field)

    def prompt_tokens(self, prompt: str) -> tuple[list[int], list[str]]:
        """The end of the prompt, up to half of the context as in training, and a warning if that is not all of it."""
        most, text = self.facts.context_length // 2 - 1, prompt.strip()
        end = text[-most * _LONGEST_TOKEN :]
        tokens = self.tokenizer.encode(f" {end}") if end else []
        is_cut = len(tokens) > most or len(end) < len(text)
        return tokens[-most:], [f"prompt is too long for this model. Its last {most} tokens were used."] * is_cut
