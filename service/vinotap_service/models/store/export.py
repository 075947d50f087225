"""Exports a checkpoint to OpenVINO IR and compresses its weights. It needs torch, so only the converter runs it."""

import shutil
from collections.abc import Callable
from pathlib import Path

from vinotap_service.models.store.folder import SMALL_FILES, ModelFolder


def export(source: ModelFolder, target: Path, scratch: Path, weights: str, stage: Callable[[str], None]) -> None:
    from vinotap_service.models.families import family_of
    from vinotap_service.models.verification.export import ExportCheck

    family = family_of(source)
    stage("computing reference answers")
    check = ExportCheck(source)
    family.before_export()
    stage("tracing the model")
    trace(source, scratch, family.export_task)
    copy_small_files(source, target, scratch)
    stage("checking the export")
    check.run(target, scratch)
    for graph in sorted(scratch.glob("openvino_*model.xml")):
        # Embedders and vision encoders lose too much in 4 bits.
        is_kept = weights != "int4" or graph.name == family.language_graph
        store_graph(graph, target, weights if is_kept else "int8", stage)


def trace(source: ModelFolder, scratch: Path, task: str) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    main_export(
        str(source.path),
        scratch,
        task=task,
        # 16-bit weights in a graph that is otherwise left in 32 bits. The exporter's own "fp16" also rounds the rotary
        # frequencies, an error that grows with the position.
        ov_config=OVConfig(dtype="fp32"),
        model_loading_kwargs={"torch_dtype": "float16"},
        library_name="transformers",
        local_files_only=True,
        trust_remote_code=source.trusted,
    )


def copy_small_files(source: ModelFolder, target: Path, scratch: Path) -> None:
    """The originals, since the exporter alters them. Its config.json is kept, because it spells out defaults."""
    for file in source.files(*SMALL_FILES):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, source.place_of(file, target))
    shutil.copyfile(scratch / "config.json", target / "config.json")


def store_graph(graph: Path, target: Path, weights: str, stage: Callable[[str], None]) -> None:
    """Moves a graph with 16-bit weights into the folder `target`, compressed unless `weights` is fp16."""
    if weights == "fp16":
        for file in (graph, graph.with_suffix(".bin")):
            shutil.move(file, target / file.name)
    else:
        stage(f"compressing {graph.stem} to {weights}")
        _compress(graph, target / graph.name, weights)


def _compress(source: Path, target: Path, weights: str) -> None:
    import nncf
    import openvino

    graph = openvino.Core().read_model(source)
    if weights == "int8":
        graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM)
    else:
        any_width = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
        graph = nncf.compress_weights(
            graph, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=64, advanced_parameters=any_width
        )
    openvino.save_model(graph, target, compress_to_fp16=False)
