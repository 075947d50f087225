"""Gets the model that --draft-model names, and checks that it fits the model that it guesses for."""

from dataclasses import replace

from tokenizers import Tokenizer

from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.store.files import ModelFiles, read_tokenizer
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report, prepare, weight_bytes

_MOST_PARAMETERS_PER_BYTE = 2


def draft_options(options: ModelOptions) -> ModelOptions:
    """A draft's mistakes cost only time, so it has the quickest weights."""
    assert options.draft_model
    plain = replace(options, revision=None, calibration=None, draft_model=None, kv_cache_mb=None, engine="auto")
    return replace(plain, model=options.draft_model, weights="int4")


def prepare_draft(options: ModelOptions, target: ModelFiles, report: Report) -> ModelFolder:
    def vet(source: ModelFolder, parameters: int) -> None:
        """Spares a long conversion. The exact sizes are compared when both models are loaded."""
        _require_same_tokens(source.name, source.tokenizer.backend_tokenizer, target)
        if parameters > _MOST_PARAMETERS_PER_BYTE * weight_bytes(target.folder.path):
            raise StartupError(f"{source.name} is larger than {target.folder.name}; swap them.")

    try:
        folder = prepare(draft_options(options), report, vet=vet)
        tokenizer = Tokenizer.from_str(read_tokenizer(folder, options.cache_dir).definition)
        _require_same_tokens(folder.name, tokenizer, target)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error
    return folder


def _require_same_tokens(name: str, theirs: Tokenizer, target: ModelFiles) -> None:
    """Added tokens may differ, as between a text model and the vision model that was made from it."""
    ours = Tokenizer.from_str(target.tokenizer.definition)
    added = theirs.get_added_tokens_decoder().keys() | ours.get_added_tokens_decoder().keys()
    for token in range(theirs.get_vocab_size()):
        if token not in added and (own := theirs.id_to_token(token)) != (wanted := ours.id_to_token(token)):
            raise StartupError(
                f"{name} has another tokenizer than {target.folder.name} (token {token} is {own!r} and not "
                f"{wanted!r}); choose a small model of the same family."
            )
