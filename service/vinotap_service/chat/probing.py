"""Finds out what a chat template can express, by rendering sample chats."""

import json
from dataclasses import dataclass, replace
from typing import Any, get_args

from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.jinja import Renderer
from vinotap_service.chat.messages import Chat, Message, Picture
from vinotap_service.chat.tool_schemas import SchemaStyle
from vinotap_service.errors import RequestError

PROBE = "vinotapprobe"
TOOLS = [Tool("lookup")]
QUESTION = Message("user", ("Hello",))
CALL = Message("assistant", (), tool_calls=(ToolCall("call00001", "lookup", '{"key": "calledkey"}'),))
RESULT = Message("tool", ("Found",), name="lookup", tool_call_id="call00001")

_ANSWER = Message("assistant", ("Hello",))
_SYSTEM = Message("system", (PROBE,))
_PLACES = 4  # of PROBE in the schema below
_ITEM = {"type": "object", "properties": {"type": {"type": "string", "description": PROBE}, PROBE: {"type": "number"}}}
_NESTED = {
    "type": "object",
    "properties": {
        "list": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "union": {"anyOf": [{"type": "string", "enum": [PROBE]}, {"type": "null"}]},
        "types": {"type": ["string", "null"], "pattern": PROBE},
    },
    "$defs": {"Item": _ITEM},
}


@dataclass(frozen=True, slots=True)
class Abilities:
    """Each is true if the template shows the thing, and false if it refuses or drops it."""

    system: bool
    system_without_question: bool  # in a chat that does not end with a user's message
    lone_system: bool  # in a chat with no user's message at all
    later_system: bool
    repeated_roles: bool
    repeated_answers: bool  # the second with an opening of its own
    opening_answer: bool  # a chat that begins with the assistant
    reasoning: bool
    calls: bool
    parallel_calls: bool
    long_ids: bool
    preambles: bool  # the text before a call, in that place
    results: bool
    stray_results: bool  # which follow no call
    result_images: bool
    question_after_result: bool


def attempt(renderer: Renderer, messages: list[Message], open_reply: bool = True, **chat: Any) -> str:
    """Empty if the template refuses."""
    try:
        return renderer.render(Chat(messages, **chat), open_reply)
    except RequestError:
        return ""


def adapt(renderer: Renderer, sees: bool) -> None:
    """Sets the forms in which the renderer hands things to its template."""
    if not attempt(renderer, [QUESTION]):
        renderer.no_tools = []  # Hermes's template for tools loops over them unasked
    renderer.takes_strings = PROBE in attempt(renderer, [Message("user", (PROBE,))])
    renderer.takes_parts = sees or not renderer.takes_strings
    parts = attempt(renderer, [Message("user", (PROBE, PROBE))])
    renderer.takes_text_parts = PROBE in parts and "'text'" not in parts.replace('"', "'")
    renderer.nests_results = True
    renderer.nests_results = "response:lookup" in attempt(renderer, [QUESTION, CALL, RESULT], tools=TOOLS)
    renderer.schema_style = "flat"
    if not attempt(renderer, [QUESTION], tools=[Tool("lookup", "", '{"properties": {"untyped": {}}}')]):
        renderer.any_type = ""  # Hermes's template recurses without end on the name of a type that it does not know
    for renderer.schema_style in get_args(SchemaStyle):
        text = attempt(renderer, [QUESTION], tools=[Tool("lookup", "", json.dumps(_NESTED))])
        if text.count(PROBE) >= _PLACES:
            return
    renderer.schema_style = "as written"


def abilities_of(renderer: Renderer, tools: list[Tool], knows_tools: bool) -> Abilities:
    """With `tools` or with none, since a model may have another template for each case."""

    def text(*messages: Message) -> str:
        return attempt(renderer, list(messages), tools=tools, thinking=True)

    probing, result = Message("user", (PROBE,)), replace(RESULT, content=(PROBE,))
    calls = knows_tools and "calledkey" in text(QUESTION, CALL, RESULT)
    results = knows_tools and PROBE in text(QUESTION, CALL, result)
    [call] = CALL.tool_calls
    thought = (replace(CALL, reasoning=PROBE), RESULT) if calls else (replace(_ANSWER, reasoning=PROBE),)
    parallel = replace(CALL, tool_calls=(call, ToolCall("call00002", PROBE, "{}")))
    long_id = replace(CALL, tool_calls=(replace(call, id=PROBE),)), replace(RESULT, tool_call_id=PROBE)
    said = text(QUESTION, replace(CALL, content=(PROBE,), reasoning="Hmm"), RESULT, _ANSWER, QUESTION)
    image = text(replace(probing, content=(PROBE, Picture(b""), PROBE))).partition(PROBE)[2].partition(PROBE)[0].strip()
    gaps = text(probing, *[replace(_ANSWER, content=(PROBE,))] * 2, QUESTION).split(PROBE)
    return Abilities(
        system=PROBE in text(_SYSTEM, QUESTION),
        system_without_question=PROBE in text(_SYSTEM, QUESTION, _ANSWER),
        lone_system=PROBE in text(_SYSTEM),
        later_system=PROBE in text(QUESTION, _ANSWER, _SYSTEM, QUESTION),
        repeated_roles=PROBE in text(QUESTION, probing),
        repeated_answers=len(gaps) == 4 and len(gaps[2]) >= len(gaps[1]),
        opening_answer=PROBE in text(_ANSWER, probing),
        reasoning=PROBE in text(QUESTION, *thought),
        calls=calls,
        parallel_calls=PROBE in text(QUESTION, parallel),
        long_ids=bool(text(QUESTION, *long_id)),
        preambles=PROBE in said.partition("calledkey")[0],
        results=results,
        stray_results=results and PROBE in text(QUESTION, _ANSWER, result),
        result_images=bool(image) and image in text(QUESTION, CALL, replace(RESULT, content=(Picture(b""),))),
        question_after_result=bool(text(QUESTION, CALL, RESULT, QUESTION)),
    )
