"""Agents' and front ends' own client libraries, against SmolLM2."""

import json

import ollama
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from tests.support.api import tool, user
from tests.support.models import TEXT_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png

WEATHER = tool("get_weather", "Gets the current weather in a city.", city={"type": "string"})
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
GREEDY = {"temperature": 0, "num_predict": 60}


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: str


class Weather(pydantic.BaseModel):
    """Gets the current weather in a city."""

    city: str


@pytest.fixture
def sdk(text_server):
    return openai.OpenAI(base_url=f"{text_server.url}/v1", api_key="unused").chat.completions


def test_the_openai_sdk_parses(sdk):
    request = {"model": "any", "messages": [user("What is the capital of France?")], "temperature": 0}
    assert sdk.parse(**request, response_format=Capital).choices[0].message.parsed == Capital(city="Paris")
    with sdk.stream(**request, response_format=Capital) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == Capital(city="Paris")


def test_the_openai_sdk_makes_a_tool_round_trip(sdk):
    request = {"model": "any", "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0, "max_tokens": 80}
    with sdk.stream(**request, messages=[QUESTION], tool_choice="required") as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees and sunny in Paris."}
    answer = sdk.create(**request, messages=[QUESTION, choice.message, result]).choices[0].message
    assert "23" in answer.content


def test_langchain(text_server):
    model = ChatOpenAI(base_url=f"{text_server.url}/v1", api_key="unused", model="any", temperature=0, max_tokens=80)
    for method in ("json_schema", "function_calling"):
        assert (
            model.with_structured_output(Capital, method=method).invoke("What is the capital of France?").city
            == "Paris"
        )
    question = HumanMessage(QUESTION["content"])
    reply = model.bind_tools([Weather], tool_choice="any").invoke([question])
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("Weather", {"city": "Paris"})]
    result = ToolMessage("It is 23 degrees and sunny in Paris.", tool_call_id=reply.tool_calls[0]["id"])
    assert "23" in model.bind_tools([Weather]).invoke([question, reply, result]).content


def test_a_model_that_chooses_to_call_makes_a_valid_call(text):
    reply = text.ask([QUESTION], tools=[WEATHER], max_tokens=80)
    assert (reply.calls, reply.finish) == ([("get_weather", {"city": "Paris"})], "tool_calls")
    assert text.ask([QUESTION], tools=[WEATHER], tool_choice="none").text == text.ask([QUESTION]).text


def test_the_ollama_client_chats_and_generates(text_server):
    client, question = ollama.Client(text_server.url), "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    whole = client.chat("any", messages, options=GREEDY, logprobs=True)
    *pieces, last = client.chat("any", messages, options=GREEDY, stream=True)
    assert "Paris" in whole.message.content == "".join(piece.message.content for piece in pieces)
    assert "".join(entry.token for entry in whole.logprobs) == whole.message.content
    assert (last.done, last.done_reason, last.eval_count, last.model) == (True, "stop", whole.eval_count, TEXT_MODEL)
    assert last.total_duration > last.eval_duration > 0
    assert client.generate("any", question, options=GREEDY).response == whole.message.content
    raw = client.generate("any", "One, two,", raw=True, options={**GREEDY, "num_predict": 1})
    assert (raw.response, raw.done_reason) == (" three", "length")
    # With any string allowed, whether the model stops after the name is a near tie.
    schema = {"properties": {"city": {"enum": ["Lyon", "Paris"]}}, "required": ["city"], "additionalProperties": False}
    formatted = client.chat("any", messages, format={"type": "object", **schema}, options=GREEDY)
    assert json.loads(formatted.message.content)["city"] == "Paris"
    assert client.generate("any").done_reason == client.chat("any").done_reason == "load"


def test_the_ollama_client_makes_a_tool_round_trip(text_server):
    client = ollama.Client(text_server.url)
    [called] = [
        part.message
        for part in client.chat("any", [QUESTION], tools=[WEATHER], options=GREEDY, stream=True)
        if part.message.tool_calls
    ]
    assert called.tool_calls[0].function.arguments == {"city": "Paris"}
    result = {"role": "tool", "tool_name": "get_weather", "content": "It is 23 degrees and sunny in Paris."}
    assert "23" in client.chat("any", [QUESTION, called, result], tools=[WEATHER], options=GREEDY).message.content


def test_the_ollama_client_sends_a_picture(vision_server):
    reply = ollama.Client(vision_server.url).generate("any", NUMBER_QUESTION, images=[number_png(731)], options=GREEDY)
    assert "731" in reply.response


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"think": True}, "no thinking"), ({"options": {"mirostat": 2}}, "mirostat"), ({"suffix": "x"}, "suffix")],
)
def test_the_ollama_client_gets_errors_in_its_own_shape(text_server, fields, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        list(ollama.Client(text_server.url).generate("any", "Hi", stream=True, **fields))
    assert (caught.value.status_code, type(caught.value.error)) == (400, str)


def test_every_probe_gives_the_true_values(cramped_server):
    client, http, context = ollama.Client(cramped_server.url), cramped_server.http, 22 * 32
    [listed, _], [running], shown = client.list().models, client.ps().models, client.show("any")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == ("cramped", "llama", "INT8")
    assert listed.size == pytest.approx(135e6, rel=0.01)
    assert shown.modelinfo["general.parameter_count"] == pytest.approx(134.5e6, rel=0.01)
    assert shown.capabilities == ["completion", "tools"]
    assert running.context_length == shown.modelinfo["llama.context_length"] == context
    assert all(part.isdigit() for part in http.get("/api/version").json()["version"].split("."))
    assert http.get("/props").json() == http.get("/v1/props").json()
    assert http.get("/props").json()["default_generation_settings"]["n_ctx"] == context
    both = http.get("/api/v1/models").json()
    assert (
        both["data"][0]["context_length"]
        == both["models"][0]["loaded_instances"][0]["config"]["context_length"]
        == context
    )
