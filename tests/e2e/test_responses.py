"""Real clients of /v1/responses, and of reflection."""

import json
import subprocess
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.e2e.test_clients import grpcurl
from tests.support import needs

GREEDY = {"model": "any", "temperature": 0, "max_output_tokens": 60}


class Weather(BaseModel):
    city: Literal["Oslo", "Rome"]


@pytest.fixture
def sdk(text_server):
    with openai.OpenAI(base_url=f"{text_server.url}/v1", api_key="unused", _strict_response_validation=True) as client:
        yield client.responses
    text_server.assert_serving()


def test_the_sdk_parses_whole_and_streamed(sdk):
    request = {"input": "Which city is the capital of Norway?", "text_format": Weather, **GREEDY}
    with sdk.stream(**request) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert Weather.model_validate_json(snapshots[-1]) == streamed.output_parsed == sdk.parse(**request).output_parsed


def test_the_sdk_makes_a_tool_round_trip_and_manages_what_is_stored(sdk):
    request = {"tools": [openai.pydantic_function_tool(Weather)], **GREEDY}
    with sdk.stream(input="Weather in Oslo?", tool_choice={"type": "function", "name": "Weather"}, **request) as stream:
        asked = stream.get_final_response()
    [call] = asked.output
    assert call.parsed_arguments == Weather(city="Oslo")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    answer = sdk.create(input=[result], previous_response_id=asked.id, **request)
    resent = sdk.create(input=[{"role": "user", "content": "Weather in Oslo?"}, call, result], **request)
    assert (answer.usage.input_tokens, sdk.retrieve(answer.id)) == (resent.usage.input_tokens, answer)
    kinds = [item.type for item in sdk.input_items.list(answer.id, limit=1, order="asc")]
    assert kinds == ["message", "function_call", "function_call_output"]
    sdk.delete(answer.id)
    with pytest.raises(openai.NotFoundError):
        sdk.retrieve(answer.id)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_grpcurl_can_use_and_describe_each_reflection(text_server, version):
    name = f"grpc.reflection.{version}.ServerReflection"
    reply = json.loads(grpcurl(text_server, f"{name}/ServerReflectionInfo", body={"list_services": ""}).stdout)
    assert {name, "vinotap.v1.ResponseService"} <= {one["name"] for one in reply["list_services_response"]["service"]}
    assert f"{name} is a service" in grpcurl(text_server, "describe").stdout


def test_a_client_that_speaks_only_v1_finds_the_methods(text_server):
    if not (buf := next(needs.ROOT.glob(".tools/buf-*/node_modules/.bin/buf"), None)):
        needs.missing("buf, which `make setup` installs")
    flags = "--protocol", "grpc", "--http2-prior-knowledge", "--reflect-protocol", "grpc-v1", "--list-methods"
    listed = subprocess.check_output([buf, "curl", *flags, f"http://{text_server.target}"], text=True)
    assert "vinotap.v1.ResponseService/GetResponseChain" in listed.split()
