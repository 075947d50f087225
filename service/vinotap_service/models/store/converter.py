"""The child process that converts a checkpoint, so that no serving process ever loads torch.

python -m vinotap_service.models.store.converter SOURCE TARGET SCRATCH WEIGHTS NAME TRUSTED PIPE
"""

import os
import sys
import traceback
from pathlib import Path

from vinotap_service.errors import gist
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.processes.children import follow_parent

STAGE, FAILURE = "vinotap stage: ", "vinotap failure: "  # mark our lines among the libraries' output


def convert(source: ModelFolder, target: Path, scratch: Path, weights: str) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    from vinotap_service.models.families import family_of

    family = family_of(source)
    family.before_export()
    _say(STAGE, "tracing the model")
    main_export(
        str(source.path),
        scratch,
        task=family.export_task,
        # 16-bit weights in a graph that is otherwise left in 32 bits. The exporter's own "fp16" also rounds the rotary
        # frequencies, an error that grows with the position.
        ov_config=OVConfig(dtype="fp32"),
        model_loading_kwargs={"torch_dtype": "float16"},
        library_name="transformers",
        local_files_only=True,
        trust_remote_code=source.trusted,
    )
    (scratch / "config.json").rename(target / "config.json")
    for graph in sorted(scratch.glob("openvino_*model.xml")):
        if weights == "fp16":
            for file in (graph, graph.with_suffix(".bin")):
                file.rename(target / file.name)
        else:
            # Embedders and vision encoders lose too much in 4 bits.
            _compress(graph, target / graph.name, weights if graph.name == family.language_graph else "int8")


def _compress(source: Path, target: Path, weights: str) -> None:
    import nncf
    import openvino

    _say(STAGE, f"compressing {source.stem} to {weights}")
    graph = openvino.Core().read_model(source)
    if weights == "int8":
        graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM)
    else:
        any_width = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
        graph = nncf.compress_weights(
            graph, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=64, advanced_parameters=any_width
        )
    openvino.save_model(graph, target, compress_to_fp16=False)


def _say(mark: str, text: str) -> None:
    print(f"\n{mark}{text}", file=sys.stderr, flush=True)  # the newline ends a progress bar's line


def main(source: str, target: str, scratch: str, weights: str, name: str, trusted: str, pipe: str) -> int:
    for stream in (1, 2):  # by descriptor, to catch what native code writes too
        os.dup2(int(pipe), stream)
    follow_parent()
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder = ModelFolder(Path(source), name, bool(trusted))
    try:
        convert(folder, Path(target), Path(scratch), weights)
    except Exception as error:
        traceback.print_exc()
        _say(FAILURE, folder.advice_on(error) or gist(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
