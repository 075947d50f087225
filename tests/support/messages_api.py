"""Anthropic's SDK as a client of the gateway, with each reply and event checked against the SDK's own types."""

import json
import re

import anthropic
import httpx2
from anthropic import types
from pydantic import TypeAdapter

from tests.support.schemas import strict_json

_EVENT = TypeAdapter(types.RawMessageStreamEvent)
_BLOCK = "(content_block_start (content_block_delta )+content_block_stop )"
_ORDER = re.compile(f"message_start {_BLOCK}*(message_delta message_stop |(content_block_(start|delta) )*error )")
_DELTAS = {"text": {"text_delta"}, "thinking": {"thinking_delta", "signature_delta"}, "tool_use": {"input_json_delta"}}


def sdk_of(http, **options):
    """`http` is an httpx client of a gateway. The SDK itself validates nothing."""

    def forward(request):
        response = http.request(
            request.method,
            request.url.raw_path.decode(),
            headers=request.headers.multi_items(),
            content=request.content,
        )
        check(response)
        return httpx2.Response(response.status_code, headers=response.headers.multi_items(), content=response.content)

    client = httpx2.Client(transport=httpx2.MockTransport(forward), trust_env=False)
    options = {"api_key": "unused", "max_retries": 0, **options}
    return anthropic.Anthropic(base_url="http://127.0.0.1", http_client=client, **options)


def check(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        return events_of(response)
    kind = types.MessageTokensCount if response.url.path.endswith("count_tokens") else types.Message
    return _valid(TypeAdapter(kind if response.is_success else types.ErrorResponse), strict_json(response.text))


def events_of(response):
    *frames, rest = response.text.split("\n\n")
    assert not rest
    events, blocks = [], []
    for frame in frames:
        name, data = re.fullmatch(r"event: (\w+)\ndata: (.*)", frame).groups()
        events.append(event := strict_json(data))
        assert event["type"] == name
        if name != "ping":
            _valid(TypeAdapter(types.ErrorResponse) if name == "error" else _EVENT, event)
        blocks += [event["content_block"]["type"]] if name == "content_block_start" else []
        assert event.get("index", len(blocks) - 1) == len(blocks) - 1
        assert name != "content_block_delta" or event["delta"]["type"] in _DELTAS[blocks[-1]]
    assert _ORDER.fullmatch("".join(f"{event['type']} " for event in events if event["type"] != "ping"))
    return events


def _valid(adapter, data):
    """Strictly, and with no field that the SDK does not know but `vinotap`."""
    known = {key: value for key, value in data.items() if key != "vinotap"}
    if "details" in known.get("error", ()):  # the SDK types it apart from the rest of an error
        known["error"] = dict(known["error"])
        _valid(TypeAdapter(types.ThreadUnsupportedRequestErrorDetails), known["error"].pop("details"))
    adapter.validate_json(json.dumps(known), strict=True, extra="forbid")
    return data


def ask(sdk, messages, stream=False, **options):
    """A greedy reply. A string stands for one message of the user."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    extra = {"temperature": 0, **options.pop("extra_body", {})}
    request = {"model": "any", "max_tokens": 60, "messages": messages, "extra_body": extra, **options}
    if not stream:
        return sdk.messages.create(**request)
    with sdk.messages.stream(**request) as events:
        return events.get_final_message()


def billed(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens + reply.usage.cache_creation_input_tokens
