"""Reads the stored conversation that a request continues, and stores its reply as the next turn."""

import asyncio
import hashlib
import json
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import asdict, astuple, dataclass, field, replace
from itertools import chain, takewhile
from typing import Any
from weakref import WeakValueDictionary

from vinotap_service.chat.formats.calls import ToolCall
from vinotap_service.chat.messages import Document, Message, parts_of
from vinotap_service.chat.reply.events import (
    Called,
    CallPiece,
    ChoiceEnd,
    Done,
    Event,
    Reasoning,
    StoredTurn,
    Text,
    Usage,
)
from vinotap_service.conversations import records, store
from vinotap_service.conversations.records import Turn
from vinotap_service.conversations.store import Head, Key, Store
from vinotap_service.errors import RequestError, invalid
from vinotap_service.processes.threads import on_thread
from vinotap_service.resources import MIB
from vinotap_service.tasks.generate.request import Request
from vinotap_service.tasks.generate.revision import turns_up_to
from vinotap_service.tasks.meter import Meter

log = logging.getLogger(__name__)

_TITLE_LENGTH = 80


@dataclass
class _Activity:
    """What this process is doing with one conversation. It lasts while any call has a part in that."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    deletions: int = 0


@dataclass(frozen=True, slots=True)
class History:
    key: Key
    turn_id: str
    fingerprint: str  # of the new messages, as they were sent
    head: Head
    system: list[Message]  # the stored system prompt
    turns: list[Turn]  # those that are still in the prompt
    repeated: Turn | None  # the stored turn with this id
    replaced: Turn | None  # by a revision. `head` and `turns` end before it.
    deletions: int  # of its _Activity, when the turn arrived

    def system_prompt(self, new: list[Message]) -> list[Message]:
        return _leading_system(new) or self.system

    def chat(self, new: list[Message], turns: int) -> list[Message]:
        """The system prompt in force, the last `turns` turns, and the new messages."""
        said = [*([*turn.messages, turn.reply] for turn in self.turns[len(self.turns) - turns :]), new]
        return self.system_prompt(new) + [one for part in said for one in part[len(_leading_system(part)) :]]


@dataclass
class Reply:
    """A one-choice reply, collected from its events."""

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


class Conversations:
    """Within one process a conversation's turns wait for each other. Between processes, the later one fails."""

    def __init__(self, conversations: Store, limit_mb: int) -> None:
        self._store = conversations
        self._limit_mb = limit_mb
        self._activities: WeakValueDictionary[Key, _Activity] = WeakValueDictionary()

    @asynccontextmanager
    async def open(self, request: Request, tenant: str) -> AsyncIterator[History]:
        key, turn_id = Key(tenant, request.conversation_id), request.turn_id or uuid.uuid4().hex
        activity = self._activities.setdefault(key, _Activity())
        deletions = activity.deletions
        sent = await on_thread(records.write_messages, request.messages)
        sent += json.dumps(astuple(request.revision)).encode() if request.revision else b""
        fingerprint, size = hashlib.sha256(sent).hexdigest(), len(sent)
        del sent  # this frame lasts as long as the reply
        async with AsyncExitStack() as held:
            async with request.budget.waiting_for("the turn before it"):
                await held.enter_async_context(activity.turn)
            known = await self._store.read(key, turn_id)
            repeated = records.read_turn(known.repeated) if known.repeated else None
            if repeated and repeated.fingerprint != fingerprint:
                raise invalid(
                    "turn_id", "is that of a stored turn with other messages; give each turn an id of its own"
                )
            if not repeated and known.store_bytes + size > self._limit_mb * MIB:
                raise store.full(self._limit_mb)
            if not repeated and size > known.disk_room:
                raise store.disk_full()
            head, turns, replaced = known.head, list[Turn](), None
            if request.revision and not repeated:
                known = await self._store.read(key, None)
                *turns, replaced = await on_thread(turns_up_to, request.revision, known.turns)
                head = known.head._replace(turns=replaced.number - 1)
            elif not repeated:
                turns = await on_thread(lambda: list(map(records.read_turn, known.turns)))
            system = [] if request.clear_system_prompt else await on_thread(records.read_messages, head.system)
            yield History(key, turn_id, fingerprint, head, system, turns, repeated, replaced, deletions)

    async def rename(self, key: Key, title: str) -> None:
        if not title.strip() or len(title) > _TITLE_LENGTH:
            raise invalid("title", f"must have 1 to {_TITLE_LENGTH} characters, and not only spaces")
        if not await self._store.rename(key, title):
            raise store.not_found()

    async def delete(self, key: Key) -> bool:
        """Also fails the turns that are being made. The store knows nothing of a first one, and would take it."""
        activity = self._activities.setdefault(key, _Activity())
        async with activity.writing:
            deleted = await self._store.delete(key)
            activity.deletions += 1
            return deleted

    async def has_turn(self, request: Request, tenant: str) -> bool:
        key = Key(tenant, request.conversation_id)
        return bool(request.turn_id and (await self._store.read(key, request.turn_id)).repeated)

    async def record(
        self,
        events: AsyncGenerator[Event, None],
        history: History,
        request: Request,
        messages: list[Message],
        kept_turns: int,
        meter: Meter,
    ) -> AsyncGenerator[Event, None]:
        """Passes the events on, but Done only once the turn is stored. A reply whose caller left is stored too."""
        head, activity, reply, storing = history.head, self._activities[history.key], Reply(), None
        new, start = (messages[:-1], request.begun) if request.begun else (messages, Message("assistant", ()))
        stored = StoredTurn(history.key.id, history.turn_id, head.turns + 1, head.turns - kept_turns)

        async def append(usage: Usage) -> None:
            text, reasoning = "".join(map(str, start.content)) + reply.text, start.reasoning + reply.reasoning
            said = Message("assistant", (text,), tool_calls=tuple(reply.calls), reasoning=reasoning)
            facts = reply.finish, asdict(usage), stored.number, stored.dropped_turns
            turn = await on_thread(records.write_turn, Turn(stored.turn_id, history.fingerprint, new, said, *facts))
            next_head = _next_head(history, stored, new)
            try:
                async with activity.writing:
                    if activity.deletions != history.deletions:
                        raise store.conflict()
                    await self._store.append(history.key, head.version, next_head, stored.turn_id, turn)
            except store.InDoubtError as error:  # the caller may not have chosen the id
                advice = f"Send the turn again with the turn_id {stored.turn_id!r}, and it is stored only once."
                raise store.InDoubtError(error.why, advice) from error

        try:
            async with aclosing(events):
                async for event in events:
                    if isinstance(event, Done):
                        done = event
                    else:
                        reply.add(event)
                        yield event
            await asyncio.shield(storing := asyncio.ensure_future(append(done.usage)))
        except (asyncio.CancelledError, GeneratorExit):
            # A reply that never began is not kept, so that a retry gets a real one. Nor is one that would take
            # the place of a whole reply to the same question.
            has_begun = reply.text or reply.reasoning or reply.calls
            if storing or (has_begun and not (request.revision and request.revision.regenerates)):
                await asyncio.shield(_quietly(storing or append(meter.usage(0)), meter.request_id))
            raise
        yield replace(done, turn=stored)


def replay(turn: Turn, conversation_id: str, meter: Meter) -> list[Event]:
    """The events of a stored turn, after Accepted."""
    usage, reply = Usage(**turn.usage), turn.reply
    meter.completion_tokens = usage.completion_tokens
    finish: Any = turn.finish
    stored = StoredTurn(conversation_id, turn.id, turn.number, turn.dropped_turns, repeated=True)
    texts = [Reasoning(0, reply.reasoning, []), Text(0, "".join(map(str, reply.content)), [])]
    return [
        *(text for text in texts if text.text),
        *(
            event
            for index, call in enumerate(reply.tool_calls)
            for event in (CallPiece(0, index, call.id, call.name, call.arguments), Called(0, call))
        ),
        ChoiceEnd(0, finish),
        Done(replace(usage, cached_tokens=usage.prompt_tokens), meter.timing(), stored),
    ]


def _leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def _next_head(history: History, stored: StoredTurn, new: list[Message]) -> Head:
    words = (part for one in new if one.role == "user" for part in one.content if isinstance(part, str))
    names = (document.name for document in parts_of(new, Document))
    title = next(filter(None, chain(words, names)), "")[:_TITLE_LENGTH]
    prompt = records.write_messages(history.system_prompt(new))
    return Head(history.head.id, uuid.uuid4().hex, stored.number, stored.dropped_turns, prompt, title, time.time())


async def _quietly(storing: Awaitable[None], request_id: str) -> None:
    try:
        await storing
    except RequestError as error:  # nobody is left to tell
        log.warning("A stopped turn was not stored. %s", error, extra={"request_id": request_id})
