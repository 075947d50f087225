"""The parts of a reply that several dialects share."""

from collections.abc import Iterator, Sequence

from google.protobuf.message import Message

from vinotap import names
from vinotap.fairness import checkpoint
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.budget_pb2 import Lever
from vinotap.v1.embedding_pb2 import EmbedResponse
from vinotap.v1.status_pb2 import Model
from vinotap_gateway.core import hints
from vinotap_gateway.core.errors import Json

WARNINGS_HEADER = "X-Vinotap-Warnings"

_MOST_NAMED = 20  # of the inputs that were cut, in a warning


def plain(message: Message) -> Json:
    """A flat message as JSON, with null for an optional field that is unset."""
    return {
        field.name: None if field.has_presence and not message.HasField(field.name) else getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
    }


def measurements(summary: pb.Summary | pb.GenerateUnaryResponse, warnings: Sequence[str], dropped: int = 0) -> Json:
    """A reply's `vinotap` object: its times, budget and stored turn, and the gateway's and the service's warnings."""
    facts = {name: round(value, 3) for name, value in plain(summary.timing).items()}
    if summary.HasField("spending"):
        given_up = [Lever.Name(lever).removeprefix("LEVER_").lower() for lever in summary.spending.given_up]
        facts |= {**plain(summary.spending), "given_up": given_up}
    if summary.HasField("turn"):
        facts |= {"turn" if name == "number" else name: value for name, value in plain(summary.turn).items()}
    facts |= {"dropped_messages": dropped} if dropped else {}
    return facts | ({"warnings": told} if (told := [*hints.warnings(), *warnings]) else {})


def task_measurements(
    timing: pb.Timing, warnings: Sequence[str] = (), truncated: Sequence[int] = (), inputs: str = "inputs"
) -> Json:
    """The `vinotap` object of an embedding, a ranking or a transcript. `truncated` has indexes of the `inputs`."""
    facts: Json = {name: round(getattr(timing, name), 3) for name in ("load_ms", "queue_ms", "total_ms")}
    told = [*hints.warnings(), *warnings]
    if truncated:
        more = f" and {len(truncated) - _MOST_NAMED} more" if len(truncated) > _MOST_NAMED else ""
        told.append(
            f"These {inputs} were too long, and were cut: {', '.join(map(str, truncated[:_MOST_NAMED]))}{more}."
        )
        facts["truncated"] = list(truncated)
    return facts | ({"warnings": told} if told else {})


def cut_inputs(answer: EmbedResponse) -> list[int]:
    return [index for index, one in enumerate(answer.embeddings) if one.truncated]


def token_logprobs(logprobs: Sequence[pb.TokenLogprob]) -> list[Json]:
    return list(each_token_logprob(logprobs))


def each_token_logprob(logprobs: Sequence[pb.TokenLogprob]) -> Iterator[Json]:
    def scored(token: pb.ScoredToken) -> Json:
        return {"token": token.piece, "logprob": token.logprob, "bytes": list(token.data)}

    def entry(one: pb.TokenLogprob) -> Json:
        trace = {"future_entropy": lookahead} if (lookahead := lookahead_of(one)) else {}
        return {**scored(one.token), "top_logprobs": [scored(top) for top in one.top], **trace}

    return map(entry, logprobs)


def lookahead_of(logprob: pb.TokenLogprob) -> Json | None:
    checkpoint()
    candidates = [
        {"token": one.piece, "p": one.probability, "entropy": one.entropy or None, "score": one.score}
        for one in logprob.lookahead.candidates
    ]
    return {"alpha": logprob.lookahead.alpha, "candidates": candidates} if candidates else None


def describe_model(model: Model) -> Json:
    return {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "vinotap",
        "context_length": model.context_length or None,  # unknown until its first load
        "task": names.task_name(model),
        **({"dimensions": model.dimensions} if model.dimensions else {}),
    }


def parameter_size(model: Model) -> str:
    return f"{count / 1e9:.1f}B" if (count := model.parameters) >= 1e9 else f"{count / 1e6:.0f}M" if count else ""
