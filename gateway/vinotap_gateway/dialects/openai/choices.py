"""What differs between a chat completion and a text completion: the shape of a choice."""

from collections import Counter
from collections.abc import Iterable, Sequence

from vinotap.fairness import checkpoint
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1.message_pb2 import ToolCall
from vinotap_gateway.core.errors import Json
from vinotap_gateway.core.replies import each_token_logprob, lookahead_of, token_logprobs

_FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_CANCELLED: "length",  # OpenAI has no "cancelled"
}


class Chat:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, logprobs: bool) -> None:
        self._wants_logprobs = logprobs
        self._calls_begun: Counter[int] = Counter()  # by choice
        self._calls_ended: Counter[int] = Counter()

    def whole(self, index: int, choice: pb.Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message |= {"content": choice.text or None, "tool_calls": [_call(call) for call in choice.tool_calls]}
        logprobs = self._logprobs(each_token_logprob(choice.logprobs)) if self._wants_logprobs else None
        return _choice(index, choice.finish_reason, message=message, logprobs=logprobs)

    def opening(self, index: int) -> Json:
        """The first chunk of a streamed choice."""
        return _choice(index, pb.FINISH_REASON_UNSPECIFIED, delta={"role": "assistant", "content": ""}, logprobs=None)

    def piece(self, event: pb.GenerateResponse) -> Json | None:
        """None for a whole call that was already sent in pieces."""
        delta: Json = {}
        match event.WhichOneof("event"):
            case "text":
                delta["content"] = event.text
            case "reasoning":
                delta["reasoning_content"] = event.reasoning
            case "tool_call_piece":
                # Clients join the strings of a call's chunks, so only the first has the id, the type and the name.
                part = event.tool_call_piece
                is_first = part.index >= self._calls_begun[event.choice]
                self._calls_begun[event.choice] = part.index + 1
                call = _call(part) if is_first else {"function": {"arguments": part.arguments}}
                delta["tool_calls"] = [{"index": part.index, **call}]
            case "tool_call":
                index = self._calls_ended[event.choice]
                self._calls_ended[event.choice] += 1
                if index < self._calls_begun[event.choice]:
                    return None
                delta["tool_calls"] = [{"index": index, **_call(event.tool_call)}]
        logprobs = self._logprobs(token_logprobs(event.logprobs)) if event.logprobs else None
        return _choice(event.choice, event.finish_reason, delta=delta, logprobs=logprobs)

    @staticmethod
    def _logprobs(entries: Iterable[Json]) -> Json:
        return {"content": entries, "refusal": None}


class Completion:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, logprobs: bool) -> None:
        self._wants_logprobs = logprobs

    def whole(self, index: int, choice: pb.Choice) -> Json:
        return _choice(index, choice.finish_reason, text=choice.text, logprobs=self._logprobs(choice.logprobs))

    def opening(self, index: int) -> None:
        return None

    def piece(self, event: pb.GenerateResponse) -> Json:
        logprobs = self._logprobs(event.logprobs)
        return _choice(event.choice, event.finish_reason, text=event.echo + event.text, logprobs=logprobs)

    def _logprobs(self, logprobs: Sequence[pb.TokenLogprob]) -> Json | None:
        if not self._wants_logprobs:
            return None
        known = [one if one.token.HasField("logprob") else None for one in logprobs]
        return {
            "tokens": [one.token.piece for one in logprobs],
            "token_logprobs": [one.token.logprob if one else None for one in known],
            "top_logprobs": [_top(one) if one else None for one in known],
            "text_offset": [one.text_offset for one in logprobs],
            **({"future_entropy": traces} if any(traces := list(map(lookahead_of, logprobs))) else {}),
        }


ChoiceShape = Chat | Completion


def _top(logprob: pb.TokenLogprob) -> Json:
    """As at OpenAI, the chosen token is always listed, even if it is not among the likeliest."""
    checkpoint()
    return {top.piece: top.logprob for top in (*logprob.top, logprob.token)}


def _call(call: ToolCall | pb.ToolCallPiece) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _choice(index: int, finish_reason: pb.FinishReason.ValueType, **content: object) -> Json:
    return {"index": index, **content, "finish_reason": _FINISH_REASONS.get(finish_reason)}
