"""Runs a compiled graph."""

import openvino as ov


def run(request: ov.InferRequest) -> None:
    """Unlike `infer`, this does not copy the results."""
    request.start_async()
    request.wait()
