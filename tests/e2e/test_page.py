"""The web page, in a real Chromium."""

import base64
import re

import pytest
from playwright.sync_api import expect, sync_playwright

import vinotap
from tests.client.standins import ABSENT, FAILED, hosted
from tests.gateway.running import Rig
from tests.support.needs import program
from tests.support.pictures import NUMBER_QUESTION, number_png
from tests.support.servers import Server
from vinotap.v1.status_pb2 import TASK_EMBED

HOSTILE = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> [a](javascript:alert(1))"

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda request: re.match("http://127.0.0.1|data:", request.url) or faults.append(request))
        yield page
        assert faults == []


def ask(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")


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
    expect(page.locator(".assistant .quiet")).to_contain_text("tokens")
    reply = page.locator(".assistant .body").inner_text()
    page.reload()
    expect(page.locator(".assistant .body")).to_have_text(reply)
    assert page.locator(".user img").evaluate("image => image.naturalWidth") == 640


def test_a_stored_chat_shows_the_names_of_its_documents(page, text_server):
    question = vinotap.user(vinotap.document(b"It rained.", name=HOSTILE), "What happened?")
    text_server.client.generate_unary([question], conversation_id="with-a-file", max_tokens=1)
    page.goto(text_server.url)
    page.select_option("#sessions", "with-a-file")
    expect(page.locator(".user div.quiet")).to_have_text(HOSTILE)


def test_a_reply_is_markdown_and_its_html_stays_text(page, text_server):
    reply = f"# Title\n**Bold** {HOSTILE}\n\n1. `one`\n   - deep\n2. two\n\n```\n<b>\n```\n|a|b|\n|-|-|\n|1|2|"
    chat = [{"role": "user", "content": HOSTILE}]
    text_server.http.post(
        "/v1/chat/completions", json={"messages": chat, "conversation_id": "hostile", "guided_choice": [reply]}
    )
    page.goto(text_server.url)
    expect(page.locator("#sessions option[value=hostile]")).to_have_text(HOSTILE[:80])
    page.select_option("#sessions", "hostile")
    for selector, text in {
        ".user": HOSTILE,
        ".assistant": HOSTILE,
        "strong": "Bold",
        "ol ul": "deep",
        "pre": "<b>",
        "td + td": "2",
    }.items():
        expect(page.locator(f"#messages {selector}")).to_contain_text(text)
    assert page.locator("#messages :is(script, img, a, b)").count() == 0
    assert page.evaluate("window.ran") is None


def test_stop_and_an_error_by_keyboard(page, text_server):
    page.goto(text_server.url)
    ask(page, "a " * 9000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.locator("#question")).to_have_value("a " * 9000)
    ask(page, "Write a very long story about a dragon.")
    expect(page.locator(".assistant .body p").first).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .quiet")).to_have_text("Stopped.")
    text_server.assert_serving()


def test_tab_takes_the_suggestion(page, text_server):
    page.goto(f"{text_server.url}/#write")
    page.locator("#editor").press_sequentially("Thank you very mu")
    expect(page.locator("#suggestion")).to_have_text(re.compile("^ch"))
    suggestion = page.locator("#suggestion").text_content()
    page.keyboard.press("Tab")
    expect(page.locator("#editor")).to_have_value(f"Thank you very mu{suggestion}")


def test_the_samplers_side_by_side(page, text_server):
    page.goto(f"{text_server.url}/#compare")
    page.get_by_role("button", name="Write both").click()
    page.locator("#entropic mark").first.hover()
    expect(page.locator("#candidates")).to_contain_text(re.compile(r"= -?0\.\d\d.*Score"))
    expect(page.locator("#plain")).not_to_be_empty()


def test_status_draws_live_charts_and_fits_a_phone(page, text_server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{text_server.url}/#status")
    expect(page.locator("#model")).to_contain_text(" on ")
    expect(page.locator("#models")).to_be_hidden()
    expect(page.locator("#charts polyline").first).to_have_attribute("points", re.compile(" "))
    expect(page.locator("#tables")).to_contain_text(re.compile("ready.*Perplexity.*pressure.*recommended rank16"))
    for view in ("Chat", "Write", "Compare", "Status"):
        page.get_by_role("link", name=view).click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_loading_a_key_settings_and_folded_reasoning(page, tiny_export):
    with Server(tiny_export, "--api-key", "ann:secret?>", "--enable-thinking") as server:
        page.route("**/health", lambda route: route.fulfill(json={"status": "loading", "detail": "Compiling"}), times=2)
        page.goto(server.ready().url)
        expect(page.locator("#notice")).to_contain_text("loading. Compiling")
        page.get_by_label("needs an API key").fill("secret?>")
        with page.expect_response("**/chat/sessions*"):
            page.keyboard.press("Enter")
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Most tokens").fill("7")
        page.get_by_label("Think before").check()
        page.get_by_role("button", name="Done").click()
        ask(page, "Hi")
        expect(page.locator(".assistant .quiet")).to_contain_text("7 tokens")
        page.get_by_role("link", name="Write").click()
        page.locator("#editor").press_sequentially("Hi")
        expect(page.locator("#suggestion")).not_to_be_empty()
        thought = [{"role": "user", "content": "Think."}]
        body = {"messages": thought, "conversation_id": "thought", "max_tokens": 9, "guided_choice": ["a"]}
        server.http.post("/v1/chat/completions", json=body, headers={"Authorization": "Bearer secret?>"})
        page.goto(server.url)
        page.select_option("#sessions", "thought")
        expect(page.locator(".assistant details div")).not_to_be_empty()
        expect(page.locator(".assistant details div")).to_be_hidden()
        page.locator(".assistant summary").click()
        expect(page.locator(".assistant details div")).to_be_visible()


def test_the_model_selector_steers_every_view(page):
    with Rig() as rig:
        first = rig.serve(hosted("vectors", task=TASK_EMBED), "a", hosted("a:2", vision=True))
        rig.serve(hosted(HOSTILE, ABSENT), hosted("broken", FAILED, detail=HOSTILE))
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(str(rig.gateway().base_url))
        selector = page.get_by_role("combobox", name="Model")
        expect(selector.locator("option")).to_have_text(["a", "a:2", HOSTILE, "broken"])
        expect(page.locator("[name=suffix] option")).to_have_text(["plain", ":entropy"])
        expect(page.locator("#attach")).to_be_hidden()
        ask(page, "Hi")
        expect(page.locator(".assistant .quiet")).to_contain_text("tokens")
        selector.press("ArrowDown")
        expect(page.locator("#attach")).to_be_visible()
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Variant").select_option(":entropy")
        page.get_by_role("button", name="Done").click()
        ask(page, "And you?")
        expect(page.locator(".assistant .body")).to_have_text(["a", "a:2"])
        expect(page.locator(".assistant .quiet").last).to_contain_text("a:2")
        turns = [request for request, _ in first.seen("Generate")]
        assert [turn.model for turn in turns] == ["a", "a:2:entropy"]
        assert turns[0].conversation_id == turns[1].conversation_id

        selector.press("ArrowDown")
        page.reload()
        expect(selector).to_have_value(HOSTILE)
        page.get_by_role("link", name="Write").click()
        page.locator("#editor").press_sequentially("Hi")
        expect(page.locator("#suggestion")).to_have_text(HOSTILE)
        page.get_by_role("link", name="Compare").click()
        page.get_by_role("button", name="Write both").click()
        expect(page.locator(".story")).to_have_text([HOSTILE] * 2)
        page.get_by_role("link", name="Status").click()
        expect(page.locator("#tables tr", has_text="vectors")).to_contain_text("embed")
        expect(page.locator("#tables tr", has_text="broken")).to_contain_text(f"failed{HOSTILE}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("window.ran") is None
