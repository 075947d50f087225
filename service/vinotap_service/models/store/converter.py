"""The child process that converts a checkpoint, so that no serving process ever loads torch.

python -m vinotap_service.models.store.converter PIPE SOURCE NAME TRUSTED
    [TARGET SCRATCH WEIGHTS GGUF METHOD TEXT THREADS]

With no TARGET, it only checks that the model's type can be exported. With GGUF, it first writes that file's weights
into SOURCE. The METHOD gptq calibrates on the file TEXT. GGUF, TEXT and THREADS may be empty.
"""

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vinotap_service.errors import StartupError, gist
from vinotap_service.models.store.export import export
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.tasks import Task, task_of
from vinotap_service.processes.children import follow_parent
from vinotap_service.textfiles import read_text

# These mark our lines among the libraries' output. A refusal is a whole message, and a failure only a cause.
STAGE, REFUSAL, FAILURE = "vinotap stage: ", "vinotap refusal: ", "vinotap failure: "

_CAPPED = "version of Transformers does not allow for the export"  # optimum-intel's words
_EXPORT_TASKS = {
    Task.EMBED: ["feature-extraction", "text-generation-with-past"],
    Task.RERANK: ["text-classification"],
    Task.TRANSCRIBE: ["automatic-speech-recognition-with-past"],
}


def _say(mark: str, text: str) -> None:
    print(f"\n{mark}{text}", file=sys.stderr, flush=True)  # the newline ends a progress bar's line


def main(pipe: str, source: str, name: str, trusted: str, *job: str) -> int:
    for stream in (1, 2):  # by descriptor, to catch what native code writes too
        os.dup2(int(pipe), stream)
    follow_parent()
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder = ModelFolder(Path(source), name, bool(trusted))
    try:
        _convert(folder, *job) if job else _check(folder)
    except Exception as error:
        traceback.print_exc()
        refusal = str(error) if isinstance(error, StartupError) else folder.advice_on(error)
        _say(REFUSAL if refusal else FAILURE, " ".join(refusal.splitlines()) or gist(error))
        return 1
    return 0


def _convert(
    folder: ModelFolder, target: str, scratch: str, weights: str, gguf: str, method: str, text: str, threads: str
) -> None:
    match task_of(folder):
        case Task.EMBED | Task.RERANK:
            from vinotap_service.models.encoders.export import export_encoder

            return _run(export_encoder, folder, Path(target), Path(scratch), weights)
        case Task.TRANSCRIBE:
            from vinotap_service.models.speech.export import export_whisper

            return _run(export_whisper, folder, Path(target), Path(scratch), weights)
        case Task.GENERATE if method == "rtn":
            return _export(folder, Path(target), Path(scratch), weights, gguf)
    from vinotap_service.models.store.quantization.calibration import calibrate
    from vinotap_service.models.store.quantization.pieces import given_pieces

    # First, so that too short a text fails before the long part.
    given = given_pieces(folder, read_text(Path(text), "--calibration")) if text else None
    _export(folder, Path(target), Path(scratch), weights, gguf)
    converted = ModelFolder(Path(target), folder.name, folder.trusted)
    return calibrate(converted, Path(scratch), given, int(threads) if threads else None, partial(_say, STAGE))


def _export(folder: ModelFolder, target: Path, scratch: Path, weights: str, gguf: str) -> None:
    if gguf:
        from vinotap_service.models.store.gguf.checkpoint import write_weights
        from vinotap_service.models.store.gguf.reader import GgufModel

        _say(STAGE, "dequantizing the weights")
        write_weights(GgufModel(Path(gguf), folder.name), folder.path)
    _run(export, folder, target, scratch, weights)


def _run(exporter: Callable[..., None], folder: ModelFolder, target: Path, scratch: Path, weights: str) -> None:
    try:
        exporter(folder, target, scratch, weights, partial(_say, STAGE))
    except StartupError:
        raise
    except Exception as error:
        if _CAPPED in str(error) or not _has_exporter(folder):
            raise _unexportable(folder) from error
        raise


def _check(folder: ModelFolder) -> None:
    from vinotap_service.models.families import family_of

    if task_of(folder) is Task.GENERATE:
        family_of(folder).before_export()
    if not _has_exporter(folder):
        raise _unexportable(folder)


def _has_exporter(folder: ModelFolder) -> bool:
    import optimum.exporters.openvino.model_configs  # noqa: F401  # registers the exporters
    from optimum.exporters.tasks import TasksManager

    from vinotap_service.models.families import family_of

    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(
            folder.model_type, exporter="openvino", library_name="transformers"
        )
    except KeyError:
        return False
    return any(one in tasks for one in _EXPORT_TASKS.get(task_of(folder)) or [family_of(folder).export_task])


def _unexportable(folder: ModelFolder) -> StartupError:
    return StartupError(
        f"{folder.name} is of the type {folder.model_type}, which the installed optimum-intel cannot export; "
        "give a ready OpenVINO export of it, or choose another model."
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
