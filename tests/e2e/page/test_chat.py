"""Messages, attachments and the list of conversations."""

import base64
import json
import re

import pytest
from playwright.sync_api import expect

import vinotap
from tests.support.api import turns_of
from tests.support.browser import (
    ENDLESS,
    HOSTILE,
    answered,
    ask,
    button,
    change_settings,
    row,
    show_options,
    steer,
    store,
)
from tests.support.documents import pdf
from tests.support.models import TEXT_MODEL
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Server
from tests.support.speech import SENTENCE, SPEECH_MODEL, spoken

CODE = "def f():\n    return '<b>'"


@pytest.fixture(scope="module")
def listening_server():
    flags = "--conversation-ttl", "3h", "--allow-host", "vinotap.test", "--max-request-mb", "2"
    with Server(TEXT_MODEL, SPEECH_MODEL, *flags) as server:
        yield server.ready()


def attach(page, name, media_type, data):
    expect(page.locator("#model")).to_contain_text("takes")
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


@pytest.mark.parametrize("way", ["paste", "drop"])
def test_a_picture_is_read_and_the_chat_survives_a_reload(page, vision_server, way):
    page.goto(vision_server.url)
    page.locator("#question").evaluate(
        """(box, [way, data]) => {
            const files = new DataTransfer();
            const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
            files.items.add(new File([bytes], "a.png", {type: "image/png"}));
            const options = {bubbles: true, clipboardData: files, dataTransfer: files};
            box.dispatchEvent(new (way === "paste" ? ClipboardEvent : DragEvent)(way, options));
        }""",
        [way, base64.b64encode(number_png(582)).decode()],
    )
    expect(page.locator("#attachments img")).to_be_visible()
    ask(page, NUMBER_QUESTION)
    expect(page.locator(".assistant .note")).to_contain_text("tokens")
    reply = page.locator(".assistant .body").inner_text()
    page.reload()
    expect(page.locator(".assistant .body")).to_have_text(reply)
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 640)


def test_a_pdf_and_a_voice_note_reach_the_model(page, listening_server):
    page.goto(listening_server.url)
    expect(page.locator("#model")).to_contain_text("ready \u00b7 takes text, PDFs, voice notes")
    attach(page, "report.pdf", "application/pdf", report := pdf("It rained on Monday."))
    attach(page, "note.wav", "audio/wav", spoken())
    steer(page, max_new_tokens=2)
    ask(page, "What happened?")
    expect(page.locator(".user p")).to_have_text(f"{SENTENCE} What happened?")
    expect(page.locator(".user .file")).to_have_text("report.pdf")
    [turn] = turns_of(listening_server, page.url.partition("id=")[2])
    assert turn.messages[0].content[0].document.data == report


def test_a_voice_note_is_recorded(page, listening_server):
    page.context.grant_permissions(["microphone"])
    page.goto(listening_server.url)
    button(page, "Record").click()
    expect(button(page, "End the recording")).to_be_visible()
    page.wait_for_timeout(1000)  # the length of the recording
    button(page, "End the recording").click()
    expect(page.locator("#attachments")).to_contain_text("Voice note")
    steer(page, max_new_tokens=2)
    button(page, "Send").click()
    answered(page, 1)
    expect(page.locator(".user p")).to_have_text(re.compile(r"\S"))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (("a.png", "image/png", number_png(1)), "a.png was not attached: .* takes no images"),
        (("a.ogg", "audio/ogg", b"Ogg"), "a.ogg was not attached: this server has no speech model"),
        (("a.txt", "text/plain", b""), "a.txt is empty"),
    ],
    ids=["image", "recording", "empty"],
)
def test_a_file_that_the_server_cannot_use_is_refused_at_once(page, server, file, cause):
    page.goto(server.url)
    attach(page, *file)
    expect(page.locator("#chat-error")).to_have_text(re.compile(cause))
    expect(page.locator("#attachments li")).to_have_count(0)


@pytest.mark.parametrize(("size", "cause"), [(9, "PDF"), (20_000_000, "max-request-mb")])
def test_a_file_that_the_server_refuses_goes_back_with_its_question(page, listening_server, size, cause):
    page.goto(listening_server.url)
    attach(page, "a.pdf", "application/pdf", b"%PDF-1.4".ljust(size))
    ask(page, "Read this")
    expect(page.locator("#chat-error")).to_contain_text(cause)
    expect(page.locator("#question")).to_have_value("Read this")
    button(page, "Remove a.pdf").click()
    expect(page.locator("#attachments li")).to_have_count(0)


def test_a_reply_is_markdown_and_its_html_stays_text(page, server):
    reply = (
        f"# Title\n**Bold** {HOSTILE} ![](http://outside.invalid/a.png)\n\n1. `one`\n   - deep\n2. two\n\n"
        f"```python\n{CODE}\n```\n|a|b|\n|-|-:|\n|1|2|\n\n**never [closed `at all\n\n<div>\n```html\n{HOSTILE}"
    )
    question = vinotap.user(vinotap.document(b"It rained.", name=HOSTILE), HOSTILE)
    said = {"choice": {"values": [reply]}}
    server.client.generate_unary([question], conversation_id=f"?#&%{HOSTILE}", output_format=said)
    page.goto(server.url)
    row(page, HOSTILE[:80]).click()
    for selector, text in {
        ".user p": HOSTILE,
        ".user .file": HOSTILE,
        "p:has(strong)": HOSTILE,
        "strong": "Bold",
        "ol ul": "deep",
        "td.right": "2",
        ".language-python .k >> nth=0": "def",
        ".language-html": HOSTILE,
        ".assistant": "**never [closed `at all<div>",
        "a": "http://outside.invalid/a.png",
    }.items():
        expect(page.locator(f"#messages {selector}")).to_contain_text(text)
    assert page.locator("main :is(script, img, a[href^=javascript], pre b)").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_long_conversation_opens_at_its_end_and_is_formatted_where_it_is_read(page, server):
    for number in range(45):
        store(server.client, "long", f"Question {number}", f"*Answer {number}*")
    page.goto(f"{server.url}/#chat?id=long")
    expect(page.locator("em", has_text="Answer 44")).to_be_in_viewport()
    expect(page.locator(".body").first).to_have_text("*Answer 0*")
    for number in range(40, 15, -1):  # no jump as the replies above get their formatting
        turn = page.locator(".turn").nth(number)
        turn.evaluate("node => node.scrollIntoView()")
        expect(page.locator(".turn").nth(number - 3).locator("em")).to_be_attached()
        expect(turn).to_be_in_viewport()
    page.get_by_role("log").press("Home")
    expect(page.locator("em", has_text="Answer 0")).to_be_in_viewport()


def test_the_stars_of_a_product_stay(page, server):
    page.goto(server.url)
    steer(page, guided_choice=["So 2*3*4 is *24*."])
    ask(page, "Multiply")
    expect(page.locator(".assistant em").last).to_have_text("24")
    assert page.locator(".assistant .body").inner_text().strip() == "So 2*3*4 is 24."


@pytest.mark.parametrize("host", ["127.0.0.1", "vinotap.test"])
def test_a_reply_and_its_code_are_copied(page, listening_server, host):
    store(listening_server.client, host, "Code", reply := f"Use *this*:\n```python\n{CODE}\n```")
    page.goto(f"http://{host}:{listening_server.http_port}/#chat?id={host}")
    for label, text in {"Copy code": CODE, "Copy": reply}.items():
        button(page, label).click()
        expect(button(page, "Copied").first).to_be_visible()
        page.locator("#question").clear()
        page.keyboard.press("Control+V")
        expect(page.locator("#question")).to_have_value(text)


def test_stop_and_an_error_by_keyboard(page, server):
    page.goto(server.url)
    ask(page, "a " * 9000)
    expect(page.locator("#chat-error")).to_contain_text("maximum context length")
    expect(page.locator("#question")).to_have_value("a " * 9000)
    steer(page, **ENDLESS)
    ask(page, "Write a very long story about a dragon.")
    expect(page.locator(".assistant .body p").first).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .note")).to_have_text("Stopped.")
    expect(page.locator("#expiry")).not_to_be_empty()
    [turn] = turns_of(server, page.url.partition("id=")[2])
    expect(page.locator(".assistant .body")).to_have_text(turn.reply.content[0].text)
    server.assert_serving()


def test_continue_regenerate_and_edit_change_what_is_stored(page, server):
    def shown_and_stored(turns):
        expect(page.locator("#messages article > :is(p, .body)")).to_have_text(
            [text for turn in turns for text in turn]
        )
        answered(page, len(turns))
        stored = turns_of(server, page.url.partition("id=")[2])
        assert [(one.messages[0].content[0].text, one.reply.content[0].text) for one in stored] == turns

    question = "Tell me a long story about a dragon."
    whole = server.client.generate_unary([vinotap.user(question)], max_tokens=12, temperature=0).choices[0].text
    page.goto(server.url)
    change_settings(page, {"Most tokens": 6, "Temperature": 0})
    ask(page, question)
    expect(page.locator(".note")).to_contain_text("Cut off")
    page.reload()
    button(page, "Continue").click()
    shown_and_stored([(question, whole)])
    steer(page, guided_choice=["No."])
    button(page, "Regenerate").click()
    shown_and_stored([(question, "No.")])
    expect(button(page, "Continue")).to_be_hidden()
    steer(page, guided_choice=["Because."])
    ask(page, "Why?")
    shown_and_stored([(question, "No."), ("Why?", "Because.")])

    button(page, "Edit").first.click()
    page.get_by_label("Edit your message").fill("Please?")
    warnings = []
    page.once("dialog", lambda dialog: (warnings.append(dialog.message), dialog.dismiss()))
    button(page, "Resend").click()
    assert "removes the 1 turn after it" in warnings[0]
    page.once("dialog", lambda dialog: dialog.accept())
    steer(page, guided_choice=["Fine."])
    button(page, "Resend").click()
    shown_and_stored([("Please?", "Fine.")])


def test_the_sidebar_searches_renames_exports_and_deletes(page, server):
    store(server.client, "b", "A caf\u00e9 in Paris", "Try *this* one.")
    store(server.client, "a", "The weather")
    page.goto(server.url)
    titles = page.locator("#conversations a")
    expect(titles).to_have_text(["The weather", "A caf\u00e9 in Paris"])
    page.get_by_label("Search titles").fill("paris CAFE")
    expect(titles).to_have_text(["A caf\u00e9 in Paris"])
    page.get_by_label("Search titles").fill("Rome")
    expect(page.locator("#list-note")).to_have_text("No title matches.")
    page.get_by_label("Search titles").clear()

    for title in ("A caf", "The weather"):
        row(page, title).click()
        expect(page.locator(".user")).to_contain_text(title)
    page.go_back()
    expect(page.locator(".user")).to_contain_text("Paris")
    expect(page.locator("#expiry")).to_have_text("Expires in 7 days")
    show_options(page, "A caf")
    page.get_by_label("Title", exact=True).fill("Trip/2")
    page.keyboard.press("Enter")
    expect(page).to_have_title("Trip/2 \u00b7 vinotap")
    assert server.client.conversation("b").conversation.title == "Trip/2"

    files = {}
    for kind in ("Markdown", "JSON"):
        show_options(page, "Trip")
        with page.expect_download() as download:
            button(page, f"Export {kind}").click()
        files[download.value.suggested_filename] = download.value.path().read_text()
    assert files["Trip 2.md"] == "# Trip/2\n\n## User\n\nA caf\u00e9 in Paris\n\n## Assistant\n\nTry *this* one.\n"
    assert json.loads(files["Trip 2.json"])["history"][1]["content"] == "Try *this* one."

    show_options(page, "Trip")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(titles).to_have_text(["The weather"])
    expect(page.locator("#title")).to_have_text("New conversation")
    page.goto(f"{server.url}/#chat?id=b")
    expect(page.locator("#placeholder")).to_contain_text("expired or been deleted")


def test_a_conversation_that_expires_soon_says_so_in_the_list(page, listening_server):
    store(listening_server.client, "soon", "Fleeting")
    page.goto(listening_server.url)
    expect(row(page, "Fleeting")).to_contain_text("Expires in 3 hours")
