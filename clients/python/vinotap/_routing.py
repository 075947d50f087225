"""Plans a call: learns which replica has which model, picks one, and tries another if that one fails.

Nothing here blocks. A plan is a generator that yields what to wait for, so that the sync and the async client share it.
"""

import copy
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import grpc

from vinotap import metadata, names
from vinotap._pool import Attempt, Pool, Replica, Route
from vinotap.errors import VinotapError
from vinotap.v1 import status_pb2
from vinotap.v1.status_pb2 import HostedModel, Model, Task

_REFRESH_SECONDS = 2  # an older status is asked for again, in the background
_EXPIRY_SECONDS = 30  # an older status, as an idle client has, is asked for again before the call
_STATUS_TIMEOUT_SECONDS = 3
_GRACE_SECONDS = 0.25  # the wait for a status that the call can do without
# A lone address may be a proxy, which needs a moment to notice that one of its replicas is gone.
_LONE_RETRY_DELAYS = (0.3, 0.7)
_NOT_MENDED_SOON = ("OVERLOADED", "MODEL_LOADING", "MODEL_FAILED", "STORE_UNAVAILABLE")
_TASKS = {
    **dict.fromkeys(("Generate", "GenerateUnary", "Autocomplete"), status_pb2.TASK_GENERATE),
    "Embed": status_pb2.TASK_EMBED,
    "Rerank": status_pb2.TASK_RERANK,
    "Transcribe": status_pb2.TASK_TRANSCRIBE,
}

Result = TypeVar("Result")


class Wait(NamedTuple):
    """Asks the client to wait until `future` is done, or for `seconds` at most. With no future, it sleeps."""

    future: Any
    seconds: float | None


class Call(NamedTuple):
    """A unary call that the client starts in the background. Its future holds the reply or a VinotapError."""

    replica: Replica
    method: str
    request: Any
    timeout: float | None
    metadata: Mapping[str, str]
    record: Callable[[Any], None] = lambda outcome: None  # gets the outcome before the future is done


Steps = Generator[Wait, None, Result]


class Plan:
    """Serves one call of the client. `only` pins it to one replica, and turns routing and retries off."""

    def __init__(self, pool: Pool, only: Replica | None, submit: Callable[[Call], Any], timeout: float | None) -> None:
        self._pool = pool
        self._replicas = [only] if only else pool.replicas()
        self._is_pinned = only is not None
        self._submit = submit
        self._timeout = timeout
        self._began = time.monotonic()
        self.is_lone = len(self._replicas) == 1

    def attempts(self, model: str | None, key: str | None, method: str) -> Iterator[Wait | Attempt]:
        """Yields attempts until the caller stops, or raises once none is left. A `model` of None suits any replica."""
        route = yield from self.route(model, method=method)
        delays = list(_LONE_RETRY_DELAYS) if self.is_lone and not self._is_pinned else []
        tried, errors = set[tuple[Replica, str | None]](), list[VinotapError]()
        while True:
            if untried := [replica for replica in route.replicas if (replica, route.name) not in tried]:
                replica = self._pool.choose(untried, route, key)
                tried.add((replica, route.name))
                yield Attempt(replica, route, self._pool.lock, self._left(), time.monotonic() - self._began, errors)
                if errors[-1].reason == "MODEL_NOT_FOUND":
                    route = yield from self.route(model, afresh=True, method=method)
            elif delays and errors[-1].reason not in _NOT_MENDED_SOON:
                tried.clear()
                yield Wait(None, delays.pop(0))
            else:
                raise _most_telling([error for error in errors if error.reason != "MODEL_NOT_FOUND"] or errors)

    def route(self, model: str | None, afresh: bool = False, method: str = "") -> Steps[Route]:
        if model is None or self.is_lone:
            return Route(dict.fromkeys(self._replicas, ""))
        task = _TASKS.get(method)
        outcomes = yield from self._learn(afresh, lambda _: self._is_certain(model, task))
        try:
            return self._route_by_memory(model, task)
        except VinotapError as error:
            if not afresh and len(outcomes) < len(self._replicas):
                return (yield from self.route(model, afresh=True, method=method))
            self._require_an_answer(outcomes.values())  # a caller with a wrong key is not told the names
            unheard = [replica.address for replica in self._replicas if not replica.hosted]
            if unheard and (error.reason == "MODEL_NOT_FOUND" or not model):
                raise _unavailable(f"{error} It may be on {', '.join(unheard)}, which has not answered yet.") from None
            raise

    def served_models(self) -> Steps[list[HostedModel]]:
        answered = yield from self._survey()
        merged: dict[str, list[HostedModel]] = {}
        for replica in self._replicas:
            for hosted in replica.hosted:
                remembered = HostedModel(model=hosted.model, aliases=hosted.aliases)
                merged.setdefault(hosted.model.id, []).append(hosted if replica in answered else remembered)
        return [_merge(copies) for copies in merged.values()]

    def models(self) -> Steps[list[Model]]:
        answered = yield from self._survey()
        request, timeout = status_pb2.ListModelsRequest(), self._left(_STATUS_TIMEOUT_SECONDS)
        outcomes = yield from self._gather(Call(replica, "ListModels", request, timeout, {}) for replica in answered)
        self._require_an_answer(outcomes.values())
        merged: dict[str, Model] = {}
        for replica in self._replicas:
            reply = outcomes.get(replica)
            has_list = isinstance(reply, status_pb2.ListModelsResponse)
            for model in reply.models if reply and has_list else (copy.copy(one.model) for one in replica.hosted):
                if not merged.setdefault(model.id, model).context_length:  # that replica has never loaded it
                    merged[model.id] = model
        return list(merged.values())

    def on_every_host(self, method: str, request: Any) -> Steps[list[HostedModel]]:
        """Loads or unloads a model on each replica that has it. One that is down or starting is left out."""
        route = yield from self.route(request.model, afresh=True)
        request.model, exact = route.name or request.model, {metadata.EXACT_MODEL: "true"} if route.is_exact else {}
        replicas = [replica for replica in route.replicas if not replica.is_silent] or list(route.replicas)
        outcomes = yield from self._gather(Call(one, method, request, self._left(), exact) for one in replicas)
        for replica, outcome in outcomes.items():
            if not isinstance(outcome, VinotapError):
                replica.states[outcome.model.model.id] = outcome.model.state
        for error in _errors(outcomes.values()):
            if error.code is not grpc.StatusCode.UNAVAILABLE or error.reason == "MODEL_FAILED":
                raise error
        self._require_an_answer(outcomes.values())
        return [outcome.model for outcome in outcomes.values() if not isinstance(outcome, VinotapError)]

    def _route_by_memory(self, model: str, task: Task.ValueType | None) -> Route:
        hosted = [(replica, one) for replica in self._replicas for one in replica.hosted]
        models = [one for _, one in hosted]
        if not model.partition(":")[0] and models:
            default = names.default_for(task or status_pb2.TASK_GENERATE, models)
            if default and names.are_several(models):
                model = default.model.id + model
            elif task and not default:
                # A model that was never loaded may have the task. Its service can tell.
                if unread := {replica: "" for replica, one in hosted if not names.task_of(one.model)}:
                    return Route(unread)
                raise names.lacking(task, "", models)
        known, suffix = names.split(model, models)
        if not names.are_several(models):
            return Route({replica: one.model.id for replica, one in hosted}, model)
        hosts = {replica: one for replica, one in hosted if known in names.names_of(one)}
        # Refused here, since a service could name only its own models that have the task.
        if task and all(names.task_of(one.model) not in (task, status_pb2.TASK_UNSPECIFIED) for one in hosts.values()):
            raise names.lacking(task, known, models)
        return Route({replica: one.model.id for replica, one in hosts.items()}, known + suffix, is_exact=True)

    def _is_certain(self, model: str, task: Task.ValueType | None) -> bool:
        """True if no replica that has yet to answer could change which model the name means."""
        if not model:
            heard = itertools.takewhile(bool, (replica.hosted for replica in self._replicas))
            return any(names.default_for(task or status_pb2.TASK_GENERATE, hosted) for hosted in heard)
        return any(model in names.names_of(one) for replica in self._replicas for one in replica.hosted)

    def _survey(self) -> Steps[list[Replica]]:
        """Asks every replica for its status, and returns those that answered."""

        def suffices(outcomes: Mapping[Replica, Any]) -> bool:
            return len(_errors(outcomes.values())) < len(outcomes) and all(one.hosted for one in self._replicas)

        outcomes = yield from self._learn(True, suffices)
        self._require_an_answer(outcomes.values())
        return [replica for replica, outcome in outcomes.items() if not isinstance(outcome, VinotapError)]

    def _learn(self, afresh: bool, suffices: Callable[[Mapping[Replica, Any]], bool]) -> Steps[dict[Replica, Any]]:
        """Asks for each status that is due, and returns the outcomes of those that the call had to wait for."""
        now, awaited = time.monotonic(), {}
        for replica in self._replicas:
            is_needed = afresh or (not replica.is_silent and now > replica.heard_at + _EXPIRY_SECONDS)
            if is_needed or now > replica.asked_at + _REFRESH_SECONDS:
                replica.asked_at, replica.unanswered_since = now, min(replica.unanswered_since, now)
                request = status_pb2.GetStatusRequest()
                future = self._submit(Call(replica, "GetStatus", request, _STATUS_TIMEOUT_SECONDS, {}, replica.record))
                if is_needed:
                    awaited[replica] = future

        def outcomes() -> dict[Replica, Any]:
            return {replica: future.result() for replica, future in awaited.items() if future.done()}

        # Patience runs from a replica's oldest unanswered question, so a frozen one does not delay each call anew.
        for patience in _GRACE_SECONDS, _STATUS_TIMEOUT_SECONDS:
            for replica, future in awaited.items():
                if not future.done() and not (replica.is_silent and patience > _GRACE_SECONDS):
                    seconds = min(replica.unanswered_since, now) + patience - time.monotonic()
                    yield Wait(future, self._left(seconds))
            if len(outcomes()) == len(awaited) or suffices(outcomes()):
                break
            if self._left() == 0:
                raise VinotapError("Deadline Exceeded", grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED")
        return outcomes()

    def _gather(self, calls: Iterable[Call]) -> Steps[dict[Replica, Any]]:
        futures = {call.replica: self._submit(call) for call in calls}
        for future in futures.values():
            yield Wait(future, None)
        return {replica: future.result() for replica, future in futures.items()}

    def _require_an_answer(self, outcomes: Iterable[Any]) -> None:
        if len(errors := _errors(outcomes := list(outcomes))) == len(outcomes):
            # Unless the caller's own time is up, a replica that ran out of time counts as down.
            errors = [error for error in errors if error.reason != "DEADLINE_EXCEEDED" or self._left() == 0]
            raise _most_telling(errors) if errors else _unavailable("No replica answers.")

    def _left(self, at_most: float = math.inf) -> float | None:
        """The seconds until the caller's deadline, or `at_most` if that is less. None means no limit."""
        left = math.inf if self._timeout is None else self._timeout - (time.monotonic() - self._began)
        return None if (least := min(left, at_most)) == math.inf else max(least, 0)


def _merge(copies: Sequence[HostedModel]) -> HostedModel:
    """One model over its replicas: as on the replica where it is readiest, with the aliases of all."""
    best = copy.copy(min(copies, key=lambda one: (Replica.rank_of(one.state), not one.model.context_length)))
    best.aliases[:] = dict.fromkeys(alias for one in copies for alias in one.aliases)
    return best


def _errors(outcomes: Iterable[Any]) -> list[VinotapError]:
    return [outcome for outcome in outcomes if isinstance(outcome, VinotapError)]


def _most_telling(errors: Sequence[VinotapError]) -> VinotapError:
    """An error that a service sent says more than a failure to reach another."""
    return next((error for error in reversed(errors) if error.reason != error.code.name), errors[-1])


def _unavailable(message: str) -> VinotapError:
    return VinotapError(message, grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE", retry_after=1.0)
