"""Reads Whisper's tokens from its tokenizer, since fine-tuned checkpoints often lack them in generation_config.json."""

import json

import tokenizers

from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.transcription_rules import SpeechTokens
from vinotap_service.errors import StartupError
from vinotap_service.models.store.files import TokenizerSpec
from vinotap_service.models.store.folder import ModelFolder

_ENGLISH_VOCABULARY = 51_864  # multilingual models have more tokens


class SpeechTokenizer:
    def __init__(self, folder: ModelFolder, spec: TokenizerSpec) -> None:
        definition = json.loads(spec.definition)
        added = {token["content"].strip("<|>"): token["id"] for token in definition["added_tokens"]}
        try:
            self.tokens = _speech_tokens(added, folder)
        except KeyError as missing:
            raise StartupError(
                f"The tokenizer of {folder.name} lacks Whisper's token <|{missing.args[0]}|>; repair its files."
            ) from None
        # Without its added tokens, it reads a control token or a timestamp in a prompt as plain text.
        plain = definition | {"added_tokens": [], "post_processor": None, "truncation": None, "padding": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(plain))
        self.token_bytes = Vocabulary(self._backend, self.tokens.end).token_bytes

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self._backend.encode(text).ids
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self.token_bytes[token] for token in tokens).decode(errors="replace")


def _speech_tokens(added: dict[str, int], folder: ModelFolder) -> SpeechTokens:
    start, translate, settings = (
        added["startoftranscript"],
        added["translate"],
        folder.config | folder.generation_config,
    )
    is_multilingual = settings.get("is_multilingual", settings["vocab_size"] > _ENGLISH_VOCABULARY)
    return SpeechTokens(
        end=added["endoftext"],
        start=start,
        previous=added["startofprev"],
        transcribe=added["transcribe"],
        translate=translate,
        no_speech=added["notimestamps"] - 1,  # its name differs between versions
        first_timestamp=added["notimestamps"] + 1,
        languages={code: token for code, token in added.items() if is_multilingual and start < token < translate},
        suppressed=settings.get("suppress_tokens") or [],
    )
