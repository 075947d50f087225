"""The readers of callers' JSON, and the scanner of a reply's items, against the json module."""

import asyncio
import json
from contextlib import closing
from types import SimpleNamespace

from pydantic import ConfigDict

from tests.fuzz.cases import chunks, damaged, fuzz, json_object, json_value
from vinotap import VinotapError
from vinotap.v1.generation_pb2 import DetokenizeRequest
from vinotap_gateway.core import bodies
from vinotap_gateway.core.accounts import ACCOUNT
from vinotap_gateway.core.errors import ApiError
from vinotap_service.chat.jsontext import read_object
from vinotap_service.engine.unique_items import UniqueItems
from vinotap_service.errors import Reason, RequestError

DEPTH = 3
JUNK = [*'{}[],:"\\ -.e0', "NaN", "Infinity", "e999", "\\ud800", "\\udc22", "9" * 5000, "[" * 2000, "\ufeff"]


class Anything(bodies.Body):
    model_config = ConfigDict(extra="allow")


def written(rng, value):
    return json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, None, 1]))


def json_text(rng):
    return damaged(rng, written(rng, json_object(rng, 5)), JUNK)


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth_of, children), default=0)


def count_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return len(children) + sum(map(count_of, children))


def object_in(text):
    """None unless it is an object, and shallow enough."""
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and depth_of(value) <= DEPTH else None


def has_half_a_pair(text):
    plain = json.dumps(json.loads(text, object_pairs_hook=list), ensure_ascii=False)
    return any("\ud800" <= character <= "\udfff" for character in plain)


def test_the_service_reads_an_object_as_json_does_or_refuses_it():
    def check(text):
        expected, refusal = object_in(text or "{}"), None
        try:
            found = read_object(text, "tools", DEPTH)
        except RequestError as error:
            refusal = error
        if refusal:
            assert (expected, refusal.reason, refusal.field) == (None, Reason.INVALID_VALUE, "tools")
            return False
        json.dumps(found, ensure_ascii=False).encode()
        assert found == expected or (expected is not None and has_half_a_pair(text))
        return True

    assert set(fuzz(2000, json_text, check)) == {True, False}


def test_the_gateway_reads_a_body_as_json_does_or_refuses_it():
    async def read(data, options):
        ACCOUNT.set(SimpleNamespace(hold=lambda size: None, lane=SimpleNamespace(run=asyncio.to_thread)))
        body, _ = await bodies.translate(data, Anything, lambda body: DetokenizeRequest(), options)
        return body.model_extra

    def check(case):
        text, most = case
        options = SimpleNamespace(max_json_depth=DEPTH, max_values=most, max_text_mb=1)
        expected, refusal = object_in(text.removeprefix("\ufeff")), None
        try:
            found = loop.run_until_complete(read(text.encode(), options))
        except (ApiError, VinotapError) as error:
            refusal = error
        if isinstance(refusal, VinotapError):
            assert ("--max-values" in str(refusal), len(text) * 25 > most) == (True, True)
        elif refusal:
            assert (refusal.status, expected is None or has_half_a_pair(text)) == (400, True)
        else:
            assert found == {key: value for key, value in json.loads(text.encode()).items() if value is not None}
            assert (depth_of(found) <= DEPTH, count_of(found) <= most) == (True, True)
        return type(refusal)

    with closing(asyncio.new_event_loop()) as loop:
        outcomes = fuzz(1500, lambda rng: (json_text(rng), rng.choice([26, 60, 10**6, 10**6])), check)
    assert set(outcomes) == {ApiError, VinotapError, type(None)}


def test_an_item_counts_as_repeated_just_when_it_equals_an_earlier_one():
    everywhere = [{"items": [0], "properties": {}, "others": [0], "unique": ["array"]}]

    def make(rng):
        pool = [json_value(rng, 2) for _ in range(4)]
        items = [written(rng, rng.choice(pool)) for _ in range(rng.randrange(4))]
        array = f"[{rng.choice([',', ' , ']).join(items)}]"
        return chunks(rng, rng.choice([array, f'{{"a": {array}}}']).encode())

    def repeats(value):
        children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
        spelled = {json.dumps(child, sort_keys=True) for child in children}
        return (isinstance(value, list) and len(spelled) < len(children)) or any(map(repeats, children))

    def check(tokens):
        state = UniqueItems(everywhere, "", tokens)
        for token in range(len(tokens)):
            state = state.after(token)
        assert state._repeated == repeats(json.loads(b"".join(tokens)))
        return state._repeated

    assert set(fuzz(500, make, check)) == {True, False}
