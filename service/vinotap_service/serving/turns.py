"""Makes a request the next turn of a stored conversation."""

import asyncio
import hashlib
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Message
from vinotap_service.chat.reply.events import Called, ChoiceEnd, Done, Event, Reasoning, StoredTurn, Text, Usage
from vinotap_service.conversations import records, store
from vinotap_service.conversations.records import Turn
from vinotap_service.conversations.store import Head, Key, Store
from vinotap_service.errors import RequestError, invalid
from vinotap_service.limits import MIB
from vinotap_service.serving.governing import within_deadline
from vinotap_service.serving.meter import Meter
from vinotap_service.serving.request import Request

if TYPE_CHECKING:
    from vinotap_service.serving.model import ServedModel

log = logging.getLogger(__name__)

Answer = Callable[[Request], AsyncGenerator[Event, None]]

_TITLE_LENGTH = 80


@dataclass
class _Reply:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    finish: str = "cancelled"

    def add(self, event: Event) -> None:
        match event:
            case Reasoning():
                self.reasoning += event.text
            case Text():
                self.text += event.text
            case Called():
                self.calls.append(event.call)
            case ChoiceEnd():
                self.finish = event.reason

    def message(self) -> Message:
        return Message("assistant", (self.text,), tool_calls=tuple(self.calls), reasoning=self.reasoning)


class Turns:
    """Within one process a conversation's turns wait for each other. Between processes, the later one fails."""

    def __init__(self, conversations: Store, limit_mb: int) -> None:
        self._store = conversations
        self._limit_mb = limit_mb
        self._locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    async def take(
        self, request: Request, model: "ServedModel", meter: Meter, answer: Answer
    ) -> AsyncGenerator[Event, None]:
        key, turn_id = Key(request.tenant, request.conversation_id), request.turn_id or uuid.uuid4().hex
        sent = await asyncio.to_thread(records.write_messages, request.messages)
        fingerprint = hashlib.sha256(sent).hexdigest()
        async with AsyncExitStack() as held:
            async with within_deadline(request.wishes):
                await held.enter_async_context(self._locks.setdefault(key, asyncio.Lock()))
            known = await self._store.read(key, turn_id)
            if known.repeated:
                for event in _replay(records.read_turn(known.repeated), fingerprint, request, model, meter):
                    yield event
                return
            if known.store_bytes + len(sent) > self._limit_mb * MIB:
                raise store.full(self._limit_mb)
            async with within_deadline(request.wishes):
                messages, head = await model.with_files(request.messages), known.head
            system = _opening(messages) or records.read_messages(head.system)
            history = await asyncio.to_thread(lambda: list(map(records.read_turn, known.turns)))

            def with_last(count: int) -> Request:
                said = [*([*turn.messages, turn.reply] for turn in history[len(history) - count :]), messages]
                return replace(request, messages=system + [one for part in said for one in part[len(_opening(part)) :]])

            kept = await _turns_to_keep(len(history), lambda count, share: model.fits(with_last(count), share))
            stored, reply = StoredTurn(key.id, turn_id, head.turns + 1, head.turns - kept), _Reply()

            async def keep(usage: Usage) -> None:
                facts = reply.finish, asdict(usage), stored.number, stored.dropped_turns
                turn = await asyncio.to_thread(
                    records.write_turn, Turn(turn_id, fingerprint, messages, reply.message(), *facts)
                )
                await self._store.append(key, head.version, _next_head(head, stored, system, messages), turn_id, turn)

            storing = None
            try:
                async with aclosing(answer(with_last(kept))) as events:
                    async for event in events:
                        if isinstance(event, Done):
                            done = event
                        else:
                            reply.add(event)
                            yield event
                await asyncio.shield(storing := asyncio.ensure_future(keep(done.usage)))
            except (asyncio.CancelledError, GeneratorExit):
                # A reply that never began is not kept, so that a retry gets a real one.
                if storing or reply.text or reply.reasoning or reply.calls:
                    await asyncio.shield(_quietly(storing or keep(meter.usage(0)), request))
                raise
        yield replace(done, turn=stored)


async def _turns_to_keep(count: int, fits: Callable[[int, float], Awaitable[bool]]) -> int:
    """Dropping a turn loses the cached prefix, so enough go at once to free half of the room."""
    if not count or await fits(count, 1):
        return count
    low, high = 0, count - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if await fits(middle, 0.5) else (low, middle - 1)
    return low or int(await fits(1, 1))


def _opening(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def _next_head(head: Head, stored: StoredTurn, system: list[Message], messages: list[Message]) -> Head:
    words = (part for one in messages if one.role == "user" for part in one.content if isinstance(part, str))
    title = head.title or next(words, "")[:_TITLE_LENGTH]
    prompt = records.write_messages(system)
    return Head(head.id, uuid.uuid4().hex, stored.number, stored.dropped_turns, prompt, title, time.time())


async def _quietly(storing: Awaitable[None], request: Request) -> None:
    try:
        await storing
    except RequestError as error:  # nobody is left to tell
        log.warning("A stopped turn was not stored. %s", error, extra={"request_id": request.id})


def _replay(turn: Turn, fingerprint: str, request: Request, model: "ServedModel", meter: Meter) -> list[Event]:
    if turn.fingerprint != fingerprint:
        raise invalid("turn_id", "is that of a stored turn with other messages; give each turn an id of its own")
    usage, reply = Usage(**turn.usage), turn.reply
    meter.completion_tokens = usage.completion_tokens
    finish: Any = turn.finish
    stored = StoredTurn(request.conversation_id, turn.id, turn.number, turn.dropped_turns, repeated=True)
    texts = [Reasoning(0, reply.reasoning, []), Text(0, "".join(map(str, reply.content)), [])]
    return [
        model.accept(request, usage.prompt_tokens, choices=1),
        *(text for text in texts if text.text),
        *(Called(0, call) for call in reply.tool_calls),
        ChoiceEnd(0, finish),
        Done(replace(usage, cached_tokens=usage.prompt_tokens), meter.timing(), stored),
    ]
