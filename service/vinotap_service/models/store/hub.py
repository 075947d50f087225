"""Downloads from the Hugging Face hub, and explains a failed download in one line."""

import glob
import hashlib
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import errors, model_info, snapshot_download
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from vinotap_service.errors import StartupError, gist
from vinotap_service.progress import progress

log = logging.getLogger(__name__)

# The library writes its warnings to stderr itself. Send them through our log, which may be JSON.
logging.getLogger("huggingface_hub").handlers.clear()
logging.captureWarnings(True)


@dataclass(frozen=True, slots=True)
class Listing:
    """What the hub says about a model before any of it is downloaded."""

    commit: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # by path; 0 if unknown
    parameters: int = 0  # in its safetensors files
    gguf: dict[str, Any] = field(default_factory=dict)  # "architecture", and "total" for the parameters

    def size_of(self, pattern: str) -> int:
        return sum(size for name, size in self.sizes.items() if "/" not in name and fnmatch(name, pattern))


def describe(model: str, revision: str | None) -> Listing:
    try:
        info = model_info(model, revision=revision, timeout=10, files_metadata=True)
    except (errors.HFValidationError, httpx.HTTPError, OSError) as error:
        raise StartupError(_advice(error, model, revision)) from error
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return Listing(info.sha, sizes, info.safetensors.total if info.safetensors else 0, info.gguf or {})


def download(model: str, revision: str | None, patterns: Sequence[str], commit: str | None = None) -> Path:
    """Fetches the files that match into the hub's own cache, and returns their folder.

    `commit` is where the revision stood earlier. It is asked for only if the revision has moved, since some mirrors
    list a model by its branch alone.
    """
    began = time.time()
    folder = _snapshot(model, revision, patterns)
    if commit not in (None, folder.name):
        folder = _snapshot(model, revision := commit, patterns)
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    for name in filter_repo_objects(names, allow_patterns=list(patterns), ignore_patterns=_ignored(patterns)):
        # The library trusts whatever its cache holds, and IR in our cache is the same file, by a hard link.
        if (folder / name).stat().st_mtime < began and _is_damaged((folder / name).resolve()):
            log.warning("%s of %s is damaged in Hugging Face's cache, so it is downloaded again", name, model)
            _snapshot(model, revision, [glob.escape(name)], force=True)
            if _is_damaged((folder / name).resolve()):  # without a network, the library returns what it has
                raise StartupError(f"{name} of {model} is damaged, and downloading it again failed; check the network.")
    return folder


def _ignored(patterns: Sequence[str]) -> str | None:
    """Subfolders, unless a pattern names one. The library's * matches a slash too."""
    return None if any("/" in pattern for pattern in patterns) else "*/*"


def _is_damaged(blob: Path) -> bool:
    """The hub's cache names a large file by its SHA-256, and a small one by git's hash of it."""
    if re.fullmatch("[0-9a-f]{64}", blob.name):
        digest = hashlib.sha256()
    elif re.fullmatch("[0-9a-f]{40}", blob.name):
        digest = hashlib.sha1(b"blob %d\0" % blob.stat().st_size, usedforsecurity=False)
    else:
        return False
    with blob.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() != blob.name


def _snapshot(model: str, revision: str | None, patterns: Sequence[str], force: bool = False) -> Path:
    with progress(f"Downloading {model}", 0) as bar:

        class Bars(tqdm):
            """The library makes a bar for bytes, which becomes ours, and one for files, which is hidden."""

            def __new__(cls, *arguments: Any, **options: Any) -> Any:
                return bar if options.get("unit") == "B" else tqdm(*arguments, disable=True)  # type: ignore[no-untyped-call]

        try:
            folder = snapshot_download(
                model,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=_ignored(patterns),
                tqdm_class=Bars,
                force_download=force,
            )
        except (errors.HFValidationError, httpx.HTTPError, OSError) as error:
            raise StartupError(_advice(error, model, revision)) from error
    return Path(folder)


def _advice(error: BaseException, model: str, revision: str | None) -> str:
    # With nothing in its cache, the library wraps the hub's refusal in an error about being offline.
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError):
        return f"{model} is gated; accept its terms at https://huggingface.co/{model}, then set HF_TOKEN."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision or 'main'}; check --revision."
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return f"{model} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN if it is private."
    if status in (401, 403):
        return f"The hub refuses access to {model}; check the name, and set HF_TOKEN to a token that may read it."
    if isinstance(cause, OSError) and cause.errno and cause.filename:
        return f"Cannot store {model}: {cause.strerror}: {cause.filename}; make room or set HF_HOME."
    return f"Cannot download {model} ({gist(cause)[:120]}); check the network, or give a folder that holds the model."
