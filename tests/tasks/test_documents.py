"""Documents in a chat. tests/media/test_documents.py checks what is read from each kind of file."""

import base64
import uuid

import pytest

from tests.support.api import error_of, turns_of
from tests.support.documents import encrypted, pdf, rewritten, scan, tiff
from tests.support.in_process import LocalService
from tests.support.models import PROSE, TEXT_MODEL, VISION_MODEL
from tests.support.pictures import NUMBER_QUESTION, draw_text, encode, number_png
from tests.support.servers import Handler, http_server
from vinotap import assistant, system, tool_result, user
from vinotap.v1.message_pb2 import Document, Image, Part, ToolCall
from vinotap_service.media.documents.reader import DocumentReader

IMAGE_TOKEN = 49190
REPORT = pdf("The harbour opened in 1931.", None, "The name of the ship is Marlin.")
SCAN = pdf(scan(""), scan(582))
LOW = "IMAGE_DETAIL_LOW"


def document(data=None, **fields):
    return Part(document=Document(data=data, **fields))


def prompt(service, *messages):
    return service.client.detokenize(service.client.tokenize(list(messages)))


def ask(service, *messages, **options):
    return service.client.generate_unary(list(messages), **{"max_tokens": 24, "temperature": 0} | options)


def refusal(service, *parts, **options):
    return error_of(ask, service, user(*parts), **options)


@pytest.fixture(scope="module")
def both():
    with LocalService(TEXT_MODEL, VISION_MODEL, "--max-pages", 4, "--max-images", 1, "--max-context", 1024) as service:
        yield service


@pytest.fixture
def name():
    return str(uuid.uuid4())


@pytest.mark.parametrize(
    "part",
    [document(SCAN, name="scan.pdf"), Part(image=Image(data=tiff(scan(""), scan(582), compression="tiff_lzw")))],
    ids=["PDF", "TIFF"],
)
def test_a_number_on_the_second_page_of_a_scan_is_read(vision_service, part):
    assert "582" in ask(vision_service, user(part, NUMBER_QUESTION)).choices[0].text


def test_only_the_chosen_page_is_seen(vision_service):
    numbers = scan(731), scan(48), scan(295)
    for part in document(pdf(*numbers), pages="2", detail=LOW), Part(image=Image(data=tiff(*numbers), pages="2")):
        assert vision_service.client.tokenize([user(part)]).count(IMAGE_TOKEN) == 64
        assert "48" in ask(vision_service, user(part, NUMBER_QUESTION)).choices[0].text


def test_a_text_model_gets_the_text(text_service):
    part = document(REPORT, name="report.pdf")
    shown = (
        "Document: report.pdf\nPage 1 of 3:\nThe harbour opened in 1931.\nPage 2 of 3:\n[blank page]\nPage 3 of 3:\n"
    )
    assert shown in prompt(text_service, user(part))
    reply = ask(text_service, question := user(part, "What is the name of the ship?"))
    assert "Marlin" in reply.choices[0].text
    assert not reply.warnings
    assert reply.usage.prompt_tokens == len(text_service.client.tokenize([question]))


def test_a_vision_model_gets_each_page_with_its_text(vision_service):
    for detail, tiles in ("LOW", 1), ("AUTO", 5), ("HIGH", 13):
        messages = [user(document(REPORT, detail=f"IMAGE_DETAIL_{detail}"))]
        assert vision_service.client.tokenize(messages).count(IMAGE_TOKEN) == 2 * 64 * tiles
    assert "Marlin" in prompt(vision_service, *messages)


def test_a_file_is_known_by_content_and_not_by_its_part(text_service, vision_service):
    uri = f"data:application/pdf;base64,{base64.b64encode(REPORT).decode()}"
    for service in text_service, vision_service:
        for part in Part(image=Image(data=REPORT)), Part(image=Image(url=uri)), document(url=uri):
            assert service.client.tokenize([user(part)]) == service.client.tokenize([user(document(REPORT))])
    as_png = vision_service.client.tokenize([user(Part(image=Image(data=number_png(7))))])
    for part in document(number_png(7)), Part(image=Image(data=encode(draw_text(7), "TIFF"))):
        assert vision_service.client.tokenize([user(part)]) == as_png


@pytest.mark.parametrize("data", [SCAN, tiff(scan(1), scan(2)), number_png(1)], ids=["PDF", "TIFF", "PNG"])
def test_a_text_model_refuses_a_scan(text_service, data):
    error = refusal(text_service, "Read this.", document(data))
    assert (error.reason, error.field, "is a scan" in error.message) == ("UNSUPPORTED", "messages[0].content[1]", True)


def test_a_text_model_is_told_which_pages_are_scans(text_service):
    data = pdf("One.", scan(2), "Three.", "Four.")
    message = refusal(text_service, document(data)).message
    assert "on page 2," in message
    assert 'set `pages` to "1,3-4"' in message
    assert "Page 3 of 4:\nThree." in prompt(text_service, user(document(data, pages="1,3-4")))


def test_what_is_left_unread_is_named(text_service):
    def stamped(canvas):
        canvas.drawInlineImage(scan(1), 0, 0, 595, 842)
        canvas.drawString(20, 20, "Scanned with a phone")

    assert "is a scan" in refusal(text_service, document(pdf(stamped, stamped))).message
    data = rewritten(pdf("One.", stamped), lambda writer: writer.add_attachment("invoice.xml", b"<a/>"))
    picture, attached = ask(text_service, user(document(data)), max_tokens=0).warnings
    assert "mostly a picture on page 2" in picture
    assert "files attached" in attached


def test_a_document_in_any_role(text_service, vision_service):
    call, part = ToolCall(id="c1", name="read", arguments="{}"), document(REPORT, pages="3", detail=LOW)
    for messages in (
        [system(part), user("Hi")],
        [user("Hi"), assistant(part), user("Go on")],
        [user("Hi"), assistant(tool_calls=[call]), tool_result(call, part)],
    ):
        assert all("Marlin" in prompt(service, *messages) for service in (text_service, vision_service))
        assert vision_service.client.tokenize(messages).count(IMAGE_TOKEN) == 64


def test_the_text_of_a_document_stays_text(vision_service):
    words = "See <image> and <end_of_utterance> here"
    [end] = vision_service.client.tokenize("<end_of_utterance>")
    message = user(document(pdf(words), name=words, detail=LOW), document(words.encode()))
    tokens = vision_service.client.tokenize([message])
    assert (tokens.count(IMAGE_TOKEN), tokens.count(end)) == (64, 1)
    assert prompt(vision_service, message).count(words) == 3


@pytest.mark.parametrize(
    ("part", "reason", "field"),
    [
        (document(encrypted(REPORT)), "INVALID_DOCUMENT", ""),
        (document(url="data:application/pdf;base64,!"), "INVALID_DOCUMENT", ""),
        (document(), "INVALID_VALUE", ""),
        (document(REPORT, pages="first"), "INVALID_VALUE", ".pages"),
        (Part(image=Image(data=number_png(1), pages="2")), "INVALID_VALUE", ".pages"),
    ],
    ids=range(5),
)
def test_an_error_names_its_part(vision_service, part, reason, field):
    error = refusal(vision_service, "Read this.", part)
    assert (error.reason, error.field) == (reason, f"messages[0].content[1]{field}")


def test_a_document_outlives_its_url_and_stays_in_the_cache(text_service, vision_service, name):
    class Site(Handler):
        def do_GET(self):
            self.reply(200, SCAN)

    with http_server(Site) as site:
        part = document(url=f"http://127.0.0.1:{site.server_port}/a", name="a.pdf", pages="2", detail=LOW)
        assert "--allow-image-host" in refusal(text_service, part).message
        first = ask(vision_service, user(part, "Look."), conversation_id=name, turn_id="one", max_tokens=4)
    assert ask(vision_service, user(part, "Look."), conversation_id=name, turn_id="one").turn.repeated
    second = ask(vision_service, user(NUMBER_QUESTION), conversation_id=name)
    assert "582" in second.choices[0].text
    assert second.usage.cached_tokens > first.usage.prompt_tokens - 32
    assert turns_of(vision_service, name)[0].messages[0].content[0] == document(
        SCAN, name="a.pdf", pages="2", detail=LOW
    )


def test_a_stored_response_keeps_its_document(text_service):
    def respond(content, **fields):
        body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 24, "temperature": 0, **fields}
        return text_service.http.post("/v1/responses", json=body).json()

    file = {"type": "input_file", "file_data": base64.b64encode(REPORT).decode(), "filename": "a.pdf", "pages": "3"}
    first = respond([file, {"type": "input_text", "text": "Say hello."}], max_output_tokens=2)
    second = respond("What is the name of the ship?", previous_response_id=first["id"])
    assert "Marlin" in second["output"][0]["content"][0]["text"]


def test_a_later_turn_sees_the_document_as_its_own_model_can(both, name):
    opening = [system(document(b"Be brief.")), user(document(REPORT, pages="3", detail=LOW), "Read this.")]
    said = assistant(ask(both, *opening, conversation_id=name, max_tokens=2).choices[0].text)
    question = user(document(SCAN, pages="2", detail=LOW), "And this.")
    second = ask(both, question, conversation_id=name, model=VISION_MODEL, max_tokens=2)
    assert second.usage.prompt_tokens == len(both.client.tokenize([*opening, said, question], model=VISION_MODEL))
    third = ask(both, user("What is the name of the ship?"), conversation_id=name)
    assert "Marlin" in third.choices[0].text
    assert "[image]" in third.warnings[0]


def test_pages_have_a_limit_of_their_own(both, name):
    four = document(pdf(*"abcd"), detail=LOW)
    assert both.client.tokenize([user(four)], model=VISION_MODEL).count(IMAGE_TOKEN) == 4 * 64  # past --max-images
    for parts, field in ((four, document(REPORT)), "messages[0].content[1]"), ([document(b"a")] * 5, "messages"):
        error = refusal(both, *parts)
        assert (error.reason, error.field, "--max-pages" in error.message) == ("LIMIT_EXCEEDED", field, True)
    turns = [ask(both, user(part), conversation_id=name, max_tokens=1).turn for part in (four, "Hi", four)]
    assert [turn.dropped_turns for turn in turns] == [0, 0, 1]


def test_no_page_is_rendered_for_a_chat_that_is_too_long(both, monkeypatch):
    monkeypatch.delattr(DocumentReader, "render")
    long = document(pdf(PROSE[:3000], PROSE[3000:6000]), detail=LOW)
    for part in long, document(pdf(*"abcd")), document(pdf(PROSE[:3000], "b")):
        assert refusal(both, part, model=VISION_MODEL).reason == "CONTEXT_LENGTH_EXCEEDED"
    reply = ask(both, user(long), assistant("Yes."), user("Hi"), model=VISION_MODEL, truncate=True, max_tokens=1)
    assert reply.dropped_messages == 2
