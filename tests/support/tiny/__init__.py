"""Tiny models with random weights, for families whose real weights are too large for tests."""

import hashlib
import inspect
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import openvino
from filelock import FileLock

from tests.support import templates
from tests.support.needs import ROOT
from tests.support.tiny import decoders, encoders, parts, vision
from vinotap_service.models.encoders import export as encoder_export
from vinotap_service.models.families import exporting, family_of
from vinotap_service.models.store import export
from vinotap_service.models.store.folder import ModelFolder
from vinotap_service.models.verification import export as export_check

# Importing these takes longer than an export, so each export is forked from a process that has them.
_PRELOADED = ["vinotap_service.models", "optimum.exporters.openvino.model_configs", "optimum.intel.openvino", __name__]


def checkpoint_of(name):
    make = getattr(decoders, name, None) or getattr(encoders, name, None) or getattr(vision, name)
    return _once(name, [inspect.getmodule(make), parts, templates], make)


@cache
def build(name, weights="fp16"):
    """A model by its function's name, as a checkpoint and as IR. Both are kept while the code that makes them is."""
    checkpoint = checkpoint_of(name)
    if hasattr(encoders, name):
        exporter, own = encoder_export.export_encoder, encoder_export
    else:
        exporter, own = export.export, family_of(ModelFolder(checkpoint, name)).before_export
    code = [checkpoint.name, openvino.__version__, export, export_check, exporting, own]
    make = partial(export_apart, checkpoint, weights, exporter=exporter)
    return SimpleNamespace(checkpoint=checkpoint, export=_once(f"{name}-{weights}", code, make))


@contextmanager
def exported(make):
    """The int8 IR of a model that is made for one use."""
    with tempfile.TemporaryDirectory() as scratch:
        (target := Path(scratch, "export")).mkdir()
        export_apart(make(Path(scratch, "checkpoint")), "int8", target)
        yield target


def export_apart(checkpoint, weights, target, exporter=export.export):
    """In another process, since exporting patches transformers."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context) as process, tempfile.TemporaryDirectory() as scratch:
        source = ModelFolder(checkpoint, checkpoint.name)
        process.submit(exporter, source, target, Path(scratch), weights, print).result()


def _once(label, code, make):
    text = "".join(one if isinstance(one, str) else inspect.getsource(one) for one in code)
    digest = hashlib.sha256((text + (ROOT / "constraints.txt").read_text()).encode()).hexdigest()[:12]
    folder = (ROOT / ".tools/tiny").resolve() / f"{label}-{digest}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            shutil.rmtree(staged := folder.with_suffix(".partial"), ignore_errors=True)
            staged.mkdir()
            make(staged)
            staged.rename(folder)
    return folder
