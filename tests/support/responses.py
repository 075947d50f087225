"""Calls /v1/responses, and holds every reply and event to the types of OpenAI's SDK."""

import re

from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.schemas import strict_json

_EVENT = TypeAdapter(ResponseStreamEvent)
_ITEM = "output_item.added content_part.added ({0}.delta )*{0}.done content_part.done output_item.done "
_CALL = "output_item.added (function_call_arguments.delta )*function_call_arguments.done output_item.done "
_ITEMS = "|".join([_ITEM.format("output_text"), _ITEM.format("reasoning_text"), _CALL])
_ORDER = re.compile(f"created in_progress ({_ITEMS})*(completed|incomplete) ")


def events_of(reply):
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream; charset=utf-8"), reply.text
    events = []
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", reply.text):
        assert _EVENT.validate_json(data, strict=True).type == name
        events.append(strict_json(data))
    assert len(events) == len(re.findall("^data: ", reply.text, re.MULTILINE))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def create(http, stream=False, **body):
    """The response. A stream must be in order, and its deltas and items must add up to its last event."""
    reply = http.post("/v1/responses", json={"stream": stream, **body})
    if not stream:
        assert reply.status_code == 200, reply.text
        Response.model_validate_json(reply.text, strict=True)
        return reply.json()
    events = events_of(reply)
    assert _ORDER.fullmatch("".join(event["type"].removeprefix("response.") + " " for event in events))
    response = events[-1]["response"]
    assert (events[0]["response"]["id"], events[0]["response"]["output"]) == (response["id"], [])
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    for index, item in enumerate(response["output"]):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert all(event["item_id"] == item["id"] for event in deltas)
        whole = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event["delta"] for event in deltas) == whole
    return response


def text_of(response):
    return Response.model_validate(response).output_text


def input_items(http, response, **query):
    reply = http.get(f"/v1/responses/{response['id']}/input_items", params=query)
    ResponseItemList.model_validate_json(reply.text, strict=True)
    return reply.json()


def refusal(http, status=400, **body):
    reply = http.post("/v1/responses", json=body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]
