"""Takes a request through the four stages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from vinotap_service.chat.reply.events import Event
from vinotap_service.tasks.generate.fit import fit
from vinotap_service.tasks.generate.history import Conversations, replay
from vinotap_service.tasks.generate.prepare import prepare
from vinotap_service.tasks.generate.reply_size import require_room_for_reply
from vinotap_service.tasks.generate.request import Request
from vinotap_service.tasks.generate.resolve import resolve
from vinotap_service.tasks.generate.run import accept, run
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller, Lease


async def generate(
    request: Request, lease: Lease, caller: Caller, conversations: Conversations, meter: Meter
) -> AsyncGenerator[Event, None]:
    """Whatever can be refused is refused before the first event. It ends with Done, or raises."""
    model = lease.model
    async with resolve(request, lease, caller, conversations) as resolved:
        if (history := resolved.history) and history.repeated:
            yield accept(resolved, model, history.repeated.usage["prompt_tokens"], 1, ())
            for event in replay(history.repeated, request.conversation_id, meter):
                yield event
            return
        prepared = await prepare(resolved, model)
        fitted = await fit(resolved, prepared, model)
        if not request.is_streamed:
            require_room_for_reply(request, fitted.jobs, model.limits.max_reply_mb)
        events = run(resolved, prepared, fitted, model, meter)
        if history:
            events = conversations.record(
                events, history, resolved.request, resolved.messages, prepared.kept_turns, meter
            )
        async with aclosing(events):
            async for event in events:
                yield event
