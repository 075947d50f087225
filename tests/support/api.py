"""One way to ask through either API, streamed or not, so that each case is tested on both."""

import base64
import json
import socket
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import grpc
import pytest

import vinotap
from tests.support.pictures import NUMBER_QUESTION
from tests.support.schemas import strict_json, validate
from vinotap.v1 import generation_pb2, message_pb2


@dataclass
class Reply:
    texts: dict = field(default_factory=dict)
    finishes: dict = field(default_factory=dict)
    pieces: list = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    thoughts: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)  # the name and the arguments of each

    @property
    def text(self):
        return self.texts[0]

    @property
    def finish(self):
        return self.finishes[0]

    def add(self, index, text, finish, thought="", calls=()):
        assert index not in self.finishes, "an event after the choice's end"
        self.texts[index] = self.texts.get(index, "") + text
        self.thoughts[index] = self.thoughts.get(index, "") + thought
        self.calls += [(name, strict_json(arguments)) for name, arguments in calls]
        self.pieces += [text] if text else []
        if finish:
            self.finishes[index] = finish


class RefusalError(Exception):
    def __init__(self, status, code, message, param):
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def picture(source, detail="auto"):
    # The label is wrong for most pictures, on purpose.
    url = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class _Api:
    """`source` is a raw prompt, or messages in OpenAI's form. Sampling is greedy unless a test says otherwise."""

    def __init__(self, server):
        self.server = server

    def ask(self, source, stream=False, **options):
        return self._ask(source, stream, {"temperature": 0, "max_tokens": 16, **options})

    def refusal(self, source, **options):
        """Asserts a refusal, which must be the same whether streamed or not, and come before any stream begins."""
        refusals = []
        for stream in (False, True):
            with pytest.raises(RefusalError) as caught:
                self.ask(source, stream, **options)
            refusals.append((caught.value.status, caught.value.code, caught.value.param))
        assert refusals[0] == refusals[1]
        return caught.value


class HttpApi(_Api):
    def _ask(self, source, stream, options):
        if isinstance(source, str):
            route, body, schema = "/v1/completions", {"prompt": source}, "CreateCompletionResponse"
        else:
            route, body, schema = "/v1/chat/completions", {"messages": source}, "CreateChatCompletionResponse"
        body |= {"stream": stream, "stream_options": {"include_usage": True}, **options}
        response = checked(self.server.http.post(route, json=body))
        reply, written = Reply(), {}
        for chunk in chunks_of(response) if stream else [validate(strict_json(response.text), schema)]:
            for choice in chunk["choices"]:
                said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
                own = written.setdefault(choice["index"], [])
                for piece in (call["function"] for call in said.get("tool_calls", [])):
                    own += [[piece["name"], ""]] if "name" in piece else []
                    own[-1][1] += piece["arguments"]
                is_cut = stream and choice["finish_reason"] == "length"  # then its last call may be unfinished
                calls = [one for one in own if not is_cut or _is_json(one[1])] if choice["finish_reason"] else []
                text, thought = said.get("content") or "", said.get("reasoning_content", "")
                reply.add(choice["index"], text, choice["finish_reason"], thought, calls)
        usage = chunk["usage"]
        reply.prompt_tokens, reply.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        reply.reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"]
        return reply


def _is_json(text):
    with suppress(ValueError):
        return json.loads(text) is not None
    return False


def checked(response):
    if response.status_code != 200:
        error = validate(strict_json(response.text), "ErrorResponse")["error"]
        raise RefusalError(response.status_code, error["code"], error["message"], error["param"])
    return response


def chunks_of(response):
    *events, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    assert done == "[DONE]"
    chunks = [strict_json(event) for event in events]
    for chunk in chunks:
        if chunk["object"] == "chat.completion.chunk":
            validate(chunk, "CreateChatCompletionStreamResponse")
        else:  # OpenAI too sends a null usage that its schema lacks
            present = {key: value for key, value in chunk.items() if (key, value) != ("usage", None)}
            validate(present, "CreateCompletionResponse", streamed=True)
    return chunks


class GrpcApi(_Api):
    def _ask(self, source, stream, options):
        source = source if isinstance(source, str) else [to_proto(message) for message in source]
        reply, began, options = Reply(), False, _as_grpc(**options)
        try:
            if stream:
                for event in self.server.client.generate(source, **options):
                    began, usage = True, event.done.usage
                    if event.WhichOneof("event") not in ("accepted", "done"):
                        calls = _calls([event.tool_call] if event.HasField("tool_call") else [])
                        reply.add(event.choice, event.echo + event.text, _finish(event), event.reasoning, calls)
            else:
                whole = self.server.client.generate_unary(source, **options)
                usage = whole.usage
                for index, choice in enumerate(whole.choices):
                    reply.add(index, choice.text, _finish(choice), choice.reasoning, _calls(choice.tool_calls))
        except vinotap.VinotapError as error:
            assert not began, error  # noqa: PT017
            status = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.UNAVAILABLE: 503}.get(error.code)
            if error.code is grpc.StatusCode.RESOURCE_EXHAUSTED:
                status = 429 if error.reason == "OVERLOADED" else 413
            raise RefusalError(status, error.reason.lower(), error.message, error.field) from None
        reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        reply.cached_tokens, reply.reasoning_tokens = usage.cached_tokens, usage.reasoning_tokens
        return reply


def _as_grpc(tools=(), tool_choice=None, response_format=None, reasoning_effort=None, **options):
    options["tools"] = [vinotap.tool(**tool["function"]) for tool in tools]
    if tool_choice:
        named = isinstance(tool_choice, dict)
        options["tool_choice"] = tool_choice["function"] if named else {"mode": f"TOOL_MODE_{tool_choice.upper()}"}
    if reasoning_effort:
        options["reasoning_effort"] = f"REASONING_EFFORT_{reasoning_effort.upper()}"
    match response_format:
        case {"json_schema": {"schema": schema}}:
            options["output_format"] = {"json_schema": json.dumps(schema)}
        case {"choice": values}:
            options["output_format"] = {"choice": {"values": values}}
        case {"type": kind}:
            options["output_format"] = {kind: response_format.get(kind, True)}
    return options


def _calls(calls):
    return [(call.name, call.arguments) for call in calls]


def _finish(message):
    name = generation_pb2.FinishReason.Name(message.finish_reason).removeprefix("FINISH_REASON_").lower()
    return message.finish_reason and name


def to_proto(message):
    content = message.get("content")
    content = [{"text": content}] if isinstance(content, str) else content or []
    return message_pb2.Message(
        role=f"ROLE_{message['role'].replace('developer', 'system').upper()}",
        content=[_part(part) for part in content],
        tool_calls=[{"id": call["id"], **call["function"]} for call in message.get("tool_calls", [])],
        tool_call_id=message.get("tool_call_id"),
    )


def _part(part):
    if "text" in part:
        return {"text": part["text"]}
    url, detail = part["image_url"]["url"], part["image_url"]["detail"]
    return vinotap.image(base64.b64decode(url.partition(",")[2]) if url.startswith("data:") else url, detail)


def chat_events(server, message, headers=None, **body):
    """The events of POST /chat."""
    response = checked(
        server.http.post(
            "/chat", json={"message": message, "temperature": 0, "max_new_tokens": 8, **body}, headers=headers
        )
    )
    *events, end = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    assert end == "[DONE]"
    return list(map(strict_json, events))


def prompt_of(api, messages):
    """The prompt as text, after checking that the API under test builds one of the same length."""
    tokens = api.server.client.tokenize([to_proto(message) for message in messages])
    assert api.ask(messages, max_tokens=1).prompt_tokens == len(tokens)
    return api.server.client.detokenize(tokens), tokens


def read_number(api, source, detail="auto"):
    return api.ask([user(picture(source, detail), NUMBER_QUESTION)]).text


def turns_of(server, name):
    with suppress(vinotap.VinotapError):
        return list(server.client.conversation(name).turns)
    return []


def error_of(call, *arguments, **options):
    with pytest.raises(vinotap.VinotapError) as caught:
        call(*arguments, **options)
    return caught.value


def post_hello(server, headers=None, **body):
    hello = {"messages": [user("Hello")], "max_tokens": 4, "temperature": 0}
    return checked(server.http.post("/v1/chat/completions", json=hello | body, headers=headers))


@contextmanager
def posted(http, route, **fields):
    """Sends a request, and hangs up at the end of the block without having read the reply."""
    request = http.build_request("POST", route, **fields)
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection((request.url.host, request.url.port)) as connection:
        connection.sendall(f"POST {route} HTTP/1.1\r\n{headers}\r\n".encode() + request.read())
        yield
