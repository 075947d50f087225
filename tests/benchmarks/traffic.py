"""The soak's short requests. Each gives "completed", or an HTTP status, or says what was wrong with its reply."""

import asyncio
import base64
import random
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache

import httpx

import vinotap
from tests.benchmarks.load import random_tokens
from tests.support.api import picture, tool, user
from tests.support.documents import pdf
from tests.support.models import TEXT_MODEL, VISION_MODEL
from tests.support.pictures import number_png
from tests.support.speech import SPEECH_MODEL, spoken
from vinotap.v1.generation_pb2 import AutocompleteRequest

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = TEXT_MODEL, VISION_MODEL, EMBEDDER, RERANKER, SPEECH_MODEL
BAD = [
    ("/v1/completions", {"prompt": 5}),
    ("/v1/completions", {"prompt": "a", "top_p": 7}),
    ("/v1/chat/completions", {"messages": []}),
    ("/v1/chat/completions", {"model": VISION_MODEL, "messages": [user(picture(b"x"))]}),
    ("/v1/completions", {"prompt": [10**9]}),
    ("/v1/messages", {"messages": [{"role": "nobody"}]}),
    ("/v1/responses", {"input": 5}),
    ("/api/chat", {"messages": 5}),
    ("/v1/embeddings", {"model": EMBEDDER, "input": []}),
    ("/v1/rerank", {"model": TEXT_MODEL, "query": "a", "documents": ["b"]}),
]


@asynccontextmanager
async def callers_of(server, keys):
    async with AsyncExitStack() as stack:
        tenants = []
        for key in keys:
            client = await stack.enter_async_context(vinotap.AsyncClient(server.target, api_key=key))
            tenants.append(Callers(server, key, client))
        yield tenants


class Callers:
    def __init__(self, server, key, client):
        self.grpc, self._server, self._key = client, server, key

    async def post(self, path, ending, body=None, **form):
        """A whole reply has `ending` in it. On bare sockets, since the callers share the server's cores."""
        headers = {"Authorization": f"Bearer {self._key}", "Connection": "close"}
        request = httpx.Request("POST", f"{self._server.url}{path}", headers=headers, json=body, **form)
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.http_port)
        try:
            writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
            status, reply = int((await reader.readline()).split()[1]), await reader.read()
        finally:
            writer.close()
        return status if status != 200 else "completed" if ending.encode() in reply else f"broken: {reply[-200:]}"

    async def bad(self):
        path, body = random.choice(BAD)
        return await self.post(path, "", body)


@cache
def recording():
    return spoken()


def words():
    return f"Say {random.randrange(10**6)}"


def streamed():
    return {"stream": random.random() < 0.5}


def chat(**fields):
    return {
        "messages": [user(words())],
        "max_tokens": 3,
        "stream_options": {"include_usage": True},
        "stream": True,
        **fields,
    }


async def completion(callers):
    extras = [{}, {"top_p": 0.9}, {"n": 2}, {"future_entropy": {"candidates": 2}}, {"guided_regex": "[a-z ]+"}]
    body = {"prompt": random_tokens(random.choice([4, 4, 4, 40])), "max_tokens": 3, **random.choice(extras)}
    return await callers.post("/v1/completions", '"finish_reason":"', body | streamed())


async def conversation(callers):
    return await callers.post("/v1/chat/completions", "total_tokens", chat(conversation_id=str(random.random())))


async def tools(callers):
    return await callers.post("/v1/chat/completions", "total_tokens", chat(tools=[tool("look")]))


async def image(callers):
    part = picture(number_png(random.randrange(1000), (200, 100)), detail="low")
    return await callers.post("/v1/chat/completions", "total_tokens", chat(model=VISION_MODEL, messages=[user(part)]))


async def document(callers):
    data = f"data:application/pdf;base64,{base64.b64encode(pdf(words())).decode()}"
    part = {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}
    return await callers.post("/v1/chat/completions", "total_tokens", chat(messages=[user(part)]))


async def responses(callers):
    body = {"input": words(), "max_output_tokens": 3, **streamed()}
    return await callers.post("/v1/responses", "total_tokens", body)


async def messages(callers):
    body = {"messages": [user(words())], "max_tokens": 3, **streamed()}
    return await callers.post("/v1/messages", '"stop_reason":"', body)


async def ollama(callers):
    body = {
        "model": TEXT_MODEL,
        "messages": [{"role": "user", "content": words()}],
        "options": {"num_predict": 3},
        **streamed(),
    }
    return await callers.post("/api/chat", '"done":true', body)


async def native(callers):
    body = {"message": words(), "session_id": str(random.random()), "max_new_tokens": 3}
    return await callers.post("/chat", "[DONE]", body)


async def embedding(callers):
    path, body = random.choice(["/v1/embeddings", "/api/embed"]), {"model": EMBEDDER, "input": [words(), words()]}
    return await callers.post(path, "embedding", body)


async def reranking(callers):
    body = {"model": RERANKER, "query": words(), "documents": [words(), words()]}
    return await callers.post("/v1/rerank", "relevance_score", body)


async def transcription(callers):
    return await callers.post("/v1/audio/transcriptions", "Anna", files={"file": ("a.wav", recording())})


async def over_grpc(call):
    try:
        return "completed" if await call else "broken"
    except vinotap.VinotapError as error:
        return 429 if error.reason == "OVERLOADED" else error.reason


async def grpc_stream(callers):
    async def read():
        return [event async for event in callers.grpc.generate(words(), max_tokens=3)][-1].HasField("done")

    return await over_grpc(read())


async def suggestion(callers):
    async def requests():
        yield AutocompleteRequest(context=f"{words()} and", max_tokens=2)

    [answer] = [answer async for answer in callers.grpc.autocomplete(requests())]
    return 429 if "busy" in answer.failure.message else answer.failure.message or "completed"


# With their weights. An image or a recording takes as long as a hundred of the others.
KINDS = {
    completion: 40,
    **dict.fromkeys((embedding, reranking, grpc_stream), 10),
    **dict.fromkeys((conversation, responses, messages, ollama, native, suggestion), 4),
    **dict.fromkeys((tools, document), 1),
    **dict.fromkeys((image, transcription), 0.5),
}
