"""Real clients read a drawn number with the default model."""

import asyncio
import base64
import json
import subprocess

import openai
import pytest

import vinotap
from tests.support import needs
from tests.support.api import picture, user
from tests.support.models import VISION_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import environment, free_port, run_vinotap

PNG = number_png(731)
QUESTION = [vinotap.user(vinotap.image(PNG), NUMBER_QUESTION)]
GREEDY = {"max_tokens": 16, "temperature": 0}


@pytest.fixture
def png_file(tmp_path):
    (tmp_path / "number.png").write_bytes(PNG)
    return tmp_path / "number.png"


def grpcurl(server, *method, body=None):
    command = [needs.program("grpcurl"), "-plaintext", *(["-d", "@"] if body else []), server.target, *method]
    return subprocess.run(command, input=json.dumps(body), capture_output=True, text=True)


def json_documents(output):
    return json.loads("[" + output.replace("}\n{", "},{") + "]")


def test_grpcurl(vision_server):
    content = [{"image": {"data": base64.b64encode(PNG).decode()}}, {"text": NUMBER_QUESTION}]
    request = {"messages": [{"role": "ROLE_USER", "content": content}], **GREEDY}
    events = json_documents(grpcurl(vision_server, "vinotap.v1.GenerationService/Generate", body=request).stdout)
    whole = grpcurl(vision_server, "vinotap.v1.GenerationService/GenerateUnary", body={"request": request})
    assert "731" in json.loads(whole.stdout)["choices"][0]["text"] == "".join(event.get("text", "") for event in events)
    assert "done" in events[-1]


def test_grpcurl_finds_the_services_their_health_and_the_details_of_errors(vision_server):
    assert "vinotap.v1.StatusService" in grpcurl(vision_server, "list").stdout
    assert json.loads(grpcurl(vision_server, "grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    refused = grpcurl(vision_server, "vinotap.v1.GenerationService/Generate", body={"prompt": "a", "top_p": 2})
    assert '"reason": "INVALID_VALUE"' in refused.stderr
    assert '"field": "top_p"' in refused.stderr


def test_the_python_client(vision_server):
    client = vision_server.client
    pieces = [event.text for event in client.generate(QUESTION, **GREEDY) if event.text]
    assert len(pieces) > 1
    assert "731" in "".join(pieces) == client.generate_unary(QUESTION, **GREEDY).choices[0].text


def test_the_async_python_client(vision_server, png_file):
    async def ask():
        question = [vinotap.user(vinotap.image(png_file), NUMBER_QUESTION)]
        async with vinotap.AsyncClient(vision_server.target) as client:
            streamed = "".join([event.text async for event in client.generate(question, **GREEDY, affinity="é")])
            assert "731" in streamed == (await client.generate_unary(question, **GREEDY)).choices[0].text
            assert await client.detokenize(await client.tokenize("a 🐢<|im_end|>")) == "a 🐢<|im_end|>"

    asyncio.run(ask())


def test_the_openai_sdk(vision_server):
    client = openai.OpenAI(base_url=f"{vision_server.url}/v1", api_key="unused")
    request = {"model": "gpt-4o", "messages": [user(picture(PNG), NUMBER_QUESTION)], **GREEDY}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    assert "731" in whole.choices[0].message.content == streamed.choices[0].message.content
    assert streamed.choices[0].message.role == "assistant"
    assert whole.model == streamed.model == client.models.list().data[0].id == VISION_MODEL
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(**request | {"temperature": 9})


def test_the_node_example(vision_server, png_file):
    folder = needs.ROOT / "clients/node"
    if not (folder / "node_modules").exists():
        needs.missing("`npm ci` in clients/node")
    command = [needs.program("node"), folder / "generate.js", NUMBER_QUESTION, png_file]
    assert "731" in subprocess.check_output(command, env=environment(VINOTAP_TARGET=vision_server.target), text=True)


def test_the_chat_command(vision_server, png_file):
    flags = ["--target", vision_server.target, "--temperature", 0, "--max-tokens", 16]
    assert "731" in run_vinotap("chat", *flags, "--image", png_file, NUMBER_QUESTION).stdout
    typed = f"/image {png_file}\n{NUMBER_QUESTION}\nRepeat the number.\n/reset\nRepeat the number.\n/exit\nunsent\n"
    assert ["731" in line for line in run_vinotap("chat", *flags, stdin=typed).stdout.splitlines()][:3] == [1, 1, 0]


@pytest.mark.parametrize(("flags", "words"), [([], "No service answers"), (["--image", "absent.png"], "absent.png")])
def test_the_chat_command_explains_a_failure(flags, words):
    result = run_vinotap("chat", "--target", f"127.0.0.1:{free_port()}", *flags, "Hello")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert words in line
