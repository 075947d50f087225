"""Gets the model that --draft-model names, and checks that it fits the model that it guesses for."""

from dataclasses import replace

from tokenizers import Tokenizer

from vinotap_service.config.schema import ModelOptions
from vinotap_service.errors import StartupError
from vinotap_service.models.store.files import TokenizerSpec, read_tokenizer
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.store.preparation import Report, prepare


def draft_options(options: ModelOptions) -> ModelOptions:
    """A draft's mistakes cost only time, so it has the quickest weights."""
    assert options.draft_model
    plain = replace(options, revision=None, calibration=None, draft_model=None, kv_cache_mb=None, engine="auto")
    return replace(plain, model=options.draft_model, weights="int4")


def prepare_draft(options: ModelOptions, target: TokenizerSpec, report: Report) -> ModelFolder:
    try:
        folder = prepare(draft_options(options), report)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error
    theirs, ours = (Tokenizer.from_str(one.definition) for one in (read_tokenizer(folder, options.cache_dir), target))
    # Added tokens may differ, as between a text model and the vision model that was made from it.
    added = theirs.get_added_tokens_decoder().keys() | ours.get_added_tokens_decoder().keys()
    for token in range(theirs.get_vocab_size()):
        if token not in added and (own := theirs.id_to_token(token)) != (wanted := ours.id_to_token(token)):
            raise StartupError(
                f"--draft-model {folder.name} has another tokenizer than {options.model} (token {token} is {own!r} "
                f"and not {wanted!r}); choose a small model of the same family."
            )
    return folder
