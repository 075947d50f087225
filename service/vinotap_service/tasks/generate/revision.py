"""Turns a revision into an ordinary request, with the messages of the stored turn that it replaces."""

from dataclasses import replace
from functools import partial
from itertools import dropwhile

from vinotap_service.chat.messages import Document, Message, Picture
from vinotap_service.conversations import records
from vinotap_service.conversations.records import Turn
from vinotap_service.errors import Reason, RequestError, invalid
from vinotap_service.tasks.generate.request import Request, Revision


def turns_up_to(revision: Revision, stored: list[bytes]) -> list[Turn]:
    """The turn that is replaced, after those that were in its prompt."""
    newest_first = map(records.read_turn, reversed(stored))
    if not (replaced := next((turn for turn in newest_first if turn.id == revision.turn_id), None)):
        message = "The conversation has no such turn. It may have been replaced, or deleted, or have expired."
        raise RequestError(Reason.CONFLICT, message, "revision.turn_id")
    if (later := len(stored) - replaced.number) > revision.later_turns:
        message = f"The conversation has gone on. This would remove {later} of its turns, not {revision.later_turns}."
        raise RequestError(Reason.CONFLICT, message, "revision.later_turns")
    return [*map(records.read_turn, stored[replaced.dropped_turns : replaced.number - 1]), replaced]


def revised(request: Request, replaced: Turn) -> Request:
    assert request.revision
    # The system prompt in force applies, and not the one that the turn began with.
    asked = dropwhile(lambda message: message.role == "system", replaced.messages)
    named = partial(replace, field="the turn's file")  # for the error of a model that cannot take it
    messages = [message.map_parts(Picture, named).map_parts(Document, named) for message in asked]
    if request.revision.question is not None:
        messages = _with_question(messages, request.revision.question)
    if continues := request.revision.continue_reply:
        if replaced.reply.tool_calls:
            raise invalid("revision.continue_reply", "cannot go on from a reply that called tools")
        messages.append(replaced.reply)
    templating = replace(request.templating, continue_final_message=continues)
    return replace(request, messages=request.messages + messages, templating=templating)


def _with_question(messages: list[Message], question: str) -> list[Message]:
    if not (places := [index for index, message in enumerate(messages) if message.role == "user"]):
        raise invalid("revision.question", "needs a turn that has a user's message")
    place = places[-1]
    files = [part for part in messages[place].content if not isinstance(part, str)]
    if not (files or question.strip()):
        raise invalid("revision.question", "is empty")
    return [*messages[:place], replace(messages[place], content=(*files, question)), *messages[place + 1 :]]
