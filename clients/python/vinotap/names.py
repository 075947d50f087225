"""Finds the model that a name means, as the service does. Only the service checks a suffix."""

from collections.abc import Sequence

import grpc

from vinotap.errors import VinotapError
from vinotap.v1 import status_pb2
from vinotap.v1.status_pb2 import HostedModel, Model, Task

_VERBS = {
    status_pb2.TASK_GENERATE: "generate",
    status_pb2.TASK_EMBED: "embed",
    status_pb2.TASK_RERANK: "rerank",
    status_pb2.TASK_TRANSCRIBE: "transcribe",
}


def hosted_by(status: status_pb2.GetStatusResponse) -> list[HostedModel]:
    """A service's models. A release that serves only one leaves `status.models` empty, and is described here."""
    if status.models or not status.model.id:
        return list(status.models)
    is_loading = status.state == status_pb2.STATE_LOADING
    state = status_pb2.MODEL_STATE_LOADING if is_loading else status_pb2.MODEL_STATE_READY
    facts = {name: getattr(status, name) for name in ("model", "detail", "pid", "memory_bytes", "load")}
    return [HostedModel(state=state, **facts)]


def names_of(hosted: HostedModel) -> list[str]:
    return [hosted.model.id, *hosted.aliases]


def split(name: str, models: Sequence[HostedModel]) -> tuple[str, str]:
    """Splits a name into a model's id or alias, and suffixes such as ":entropy". The longest match wins.

    An empty name means the first model that generates. Any name will do if all of `models` are the same model.
    """
    matches = [one for hosted in models for one in names_of(hosted) if f"{name}:".startswith(f"{one}:")]
    if known := max(matches, key=len, default=""):
        return known, name.removeprefix(known)
    if models and not name.partition(":")[0]:
        return (default_for(status_pb2.TASK_GENERATE, models) or models[0]).model.id, name
    if not are_several(models) and models:
        return models[0].model.id, ""
    listed = ", ".join(dict.fromkeys(one for hosted in models for one in names_of(hosted)))
    message = f"No model is named {name[:200]!r}. The names are: {listed}."
    raise VinotapError(message, grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND", "model")


def find(name: str, models: Sequence[HostedModel]) -> HostedModel:
    """The model that a request with this name gets. Raises MODEL_NOT_FOUND if there is none."""
    known, _ = split(name, models)
    return next(hosted for hosted in models if known in names_of(hosted))


def task_of(model: Model) -> Task.ValueType:
    """Unspecified until a model's files have been read. Older services state no task, and their models generate."""
    return model.task or (status_pb2.TASK_GENERATE if model.context_length else status_pb2.TASK_UNSPECIFIED)


def task_name(model: Model) -> str | None:
    """The task as a word such as "embed", or None if it is not known."""
    return _VERBS.get(task_of(model))


def default_for(task: Task.ValueType, models: Sequence[HostedModel]) -> HostedModel | None:
    """The model that an empty name means: the first that is known to have the task."""
    if task == status_pb2.TASK_GENERATE and models and not task_of(models[0].model):
        return models[0]  # it is still loading, and chats must not go to another model meanwhile
    return next((hosted for hosted in models if task_of(hosted.model) == task), None)


def lacking(task: Task.ValueType, name: str, models: Sequence[HostedModel]) -> VinotapError:
    """The error for a model that cannot do a task, or, with no name, for there being none that can."""
    able = ", ".join(dict.fromkeys(hosted.model.id for hosted in models if task_of(hosted.model) == task))
    message = f"{name} cannot {_VERBS[task]}. " if name else ""
    message += f"These models can: {able}." if able else f"No model that is served is known to {_VERBS[task]}."
    return VinotapError(message, grpc.StatusCode.INVALID_ARGUMENT, "UNSUPPORTED", "model")


def is_loaded(hosted: HostedModel) -> bool:
    return hosted.state in (status_pb2.MODEL_STATE_READY, status_pb2.MODEL_STATE_DRAINING)


def state_name(hosted: HostedModel) -> str:
    """The state as a word such as "ready", or "unavailable" if it is not known."""
    is_known = hosted.state and hosted.state in status_pb2.ModelState.values()
    return status_pb2.ModelState.Name(hosted.state).removeprefix("MODEL_STATE_").lower() if is_known else "unavailable"


def are_several(models: Sequence[HostedModel]) -> bool:
    return len({hosted.model.id for hosted in models}) > 1
