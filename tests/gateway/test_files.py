"""Documents and recordings in a chat, as each dialect hands them to the service."""

import pytest
from pydantic import ValidationError

import vinotap
from vinotap.messages import image_url
from vinotap.v1.message_pb2 import Part
from vinotap_gateway.dialects.anthropic.requests import MessagesBody
from vinotap_gateway.dialects.openai.requests import ChatBody
from vinotap_gateway.dialects.responses.items import Item
from vinotap_gateway.dialects.responses.requests import ResponseBody

URI, BARE, URL = "data:application/pdf;base64,JVBE", "data:;base64,JVBE", "https://host.example/a.pdf"
SOUND = {"type": "input_audio", "input_audio": {"data": "JVBE", "format": "mp3", "language": "de"}}
FILES = [
    ({"file_data": URI, "filename": "a.pdf", "file_id": None}, vinotap.document(URI, name="a.pdf")),
    ({"file_data": "JVBE", "pages": 2, "detail": "low"}, vinotap.document(BARE, "low", pages="2")),
    ({"file_url": URL, "pages": [1, 3]}, vinotap.document(URL, pages="1,3")),
]


def chat(*content, kind=ChatBody):
    return kind.model_validate({"messages": [{"role": "user", "content": list(content)}]}).to_proto()


def respond(*items):
    body = ResponseBody.model_validate({"input": list(items)})
    request = body.to_proto(body.input)
    assert body.to_proto([Item.model_validate(item.to_json()) for item in body.input]) == request, "once stored"
    return request


@pytest.mark.parametrize(("fields", "part"), FILES)
def test_openais_files_and_recordings(fields, part):
    parts = [part, vinotap.audio(BARE, language="de"), image_url(URL, pages="2-")]
    picture = {"type": "image_url", "image_url": {"url": URL, "pages": "2-"}}
    assert list(chat({"type": "file", "file": fields}, SOUND, picture).messages[0].content) == parts
    content = [{"type": "input_file", **fields}, SOUND, {"type": "input_image", "image_url": URL, "pages": "2-"}]
    call, output = (
        {"type": "function_call", "call_id": "c", "name": "f"},
        {"type": "function_call_output", "call_id": "c"},
    )
    request = respond({"role": "user", "content": content}, call, output | {"output": content})
    assert list(request.messages[0].content) == list(request.messages[2].content) == parts


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"file_id": "file-1"}, "file_id is not supported"),
        ({"filename": "a.pdf"}, "either file_data or file_url"),
        ({"file_data": URI, "file_url": URL}, "either file_data or file_url"),
        ({"file_data": URI, "pages": []}, "pages"),
        ({"file_data": URI, "pages": True}, "pages"),
    ],
)
def test_a_file_that_cannot_be_meant_is_refused(fields, words):
    with pytest.raises(ValidationError, match=words):
        chat({"type": "file", "file": fields})
    with pytest.raises(ValidationError, match=words):
        respond({"role": "user", "content": [{"type": "input_file", **fields}]})


def test_anthropics_documents():
    inline = {"type": "document", "source": {"type": "base64", "data": "JVBE"}, "title": "Log", "context": "May"}
    linked = {"type": "document", "source": {"type": "url", "url": URL}, "pages": "2-3"}
    scan = {"type": "image", "source": {"type": "url", "url": URL}, "pages": 2}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [linked]}
    assert [list(one.content) for one in chat(result, inline, scan, kind=MessagesBody).messages] == [
        [Part(document={"url": URL, "pages": "2-3"})],
        [
            Part(text="Context: May"),
            Part(document={"url": BARE, "name": "Log"}),
            Part(image={"url": URL, "pages": "2"}),
        ],
    ]
    with pytest.raises(ValidationError, match="no pages"):
        chat(linked | {"source": {"type": "text", "data": "a"}}, kind=MessagesBody)
