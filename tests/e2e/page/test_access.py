"""A tour of every view by keyboard alone, checked by axe-core. Set SCREENSHOTS to a folder to see each stop."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import ENDLESS, PHONE, answered, button, row, steer, watched_page, with_fields
from tests.support.documents import pdf
from tests.support.models import TEXT_MODEL
from tests.support.needs import ROOT, missing
from tests.support.servers import Server

LOOKS = {
    "desktop-light": {"viewport": {"width": 1200, "height": 800}, "color_scheme": "light"},
    "phone-dark": {"viewport": PHONE, "color_scheme": "dark"},
}
REPLY = """## Sums
Use **sum**, as [the manual](https://docs.python.org) says:

```python
def total(prices):  # a line that is much too long to fit on the screen of a phone
    return round(sum(prices), 2) or "free"
```

| Prices | Total |
|---|--:|
| `[2, 3]` | 2*1*1 + 3 |"""
# Nothing sticks out sideways, but for code and tables, which scroll.
TOO_WIDE = """[...document.querySelectorAll("body *:not(pre *, .block table *, option)")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth + 0.5)
    .map((node) => node.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def locked():
    with Server(TEXT_MODEL, *(f"--api-key={look}:{look}" for look in LOOKS)) as server:
        yield server.ready()


class Tour:
    def __init__(self, page, look):
        self.page, self._look = page, look
        found = sorted(ROOT.glob(".tools/axe-core-*/node_modules/axe-core/axe.min.js")) or missing("axe-core, from npm")
        self._axe = found[-1].read_text()

    def tab_to(self, target):
        expect(target).to_be_visible()
        for _ in range(60):
            if target.evaluate("node => node === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {target}")

    def press(self, target):
        self.tab_to(button(self.page, target).last if isinstance(target, str) else target)
        self.page.keyboard.press("Enter")

    def write(self, label, text, then=None):
        self.tab_to(self.page.get_by_label(label, exact=True))
        self.page.keyboard.press("Control+A")
        self.page.keyboard.insert_text(text)
        if then:
            self.page.keyboard.press(then)

    def view(self, name):
        self.press(self.page.get_by_role("link", name=name, exact=True))

    def check(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{self._look}-{name}.png")
        self.page.evaluate(f"() => {{ if (!window.axe) {{ {self._axe}\n}} }}")
        found = self.page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        serious = [one for one in found if one["impact"] in ("serious", "critical")]
        assert [(one["id"], one["nodes"][0]["html"]) for one in serious] == [], name
        assert self.page.evaluate(TOO_WIDE) == [], name


@pytest.fixture(params=LOOKS)
def tour(request, browser, locked):
    with watched_page(browser, **LOOKS[request.param]) as page:
        tour = Tour(page, request.param)
        page.goto(locked.url)
        tour.write("This server needs an API key", "wrong", "Enter")
        expect(page.locator("#login-error")).not_to_be_empty()
        tour.check("login-error")
        tour.write("This server needs an API key", request.param, "Enter")
        expect(page.locator("#model")).to_contain_text("takes")
        yield tour


def test_chat(tour):
    page = tour.page
    tour.check("chat-empty")
    tour.press("Settings")
    tour.write("System prompt of this conversation", "Be brief.")
    tour.check("chat-settings")
    tour.press("Done")
    with page.expect_file_chooser() as chooser:
        tour.press("Attach")
    chooser.value.set_files({"name": "prices.pdf", "mimeType": "application/pdf", "buffer": pdf("Tea costs 2.")})
    tour.write("Message", "a " * 9000, "Enter")
    expect(page.locator("#chat-error")).not_to_be_empty()
    tour.check("chat-error")
    steer(page, guided_choice=[REPLY])
    tour.write("Message", "How do I add up these prices?", "Enter")
    answered(page, 1)
    expect(page.locator(".assistant td.right")).to_contain_text("+ 3")
    tour.check("chat-reply")
    for label in ("Copy code", "Copy"):
        tour.press(label)
        expect(page.locator(":focus")).to_have_text("Copied")

    steer(page, **ENDLESS)
    tour.write("Message", "Go on", "Enter")
    expect(page.locator(".waiting p")).to_be_visible()
    tour.check("chat-busy")
    tour.press("Stop")
    expect(page.locator("#question")).to_be_focused()
    steer(page, max_new_tokens=1)
    tour.press("Continue")
    expect(page.locator(".note").last).to_contain_text("1 token")
    steer(page, guided_choice=["Again."])
    tour.press("Regenerate")
    expect(page.locator(".body").last).to_have_text("Again.")
    tour.press("Edit")
    tour.check("chat-edit")
    steer(page, guided_choice=["Welcome."])
    tour.write("Edit your message", "Thanks", "Enter")
    expect(page.locator(".body").last).to_have_text("Welcome.")

    if button(page, "Chats").is_visible():
        tour.press("Chats")
    tour.write("Search titles", "prices")
    tour.check("chat-list")
    tour.press(page.get_by_role("button", name="Rename, export"))
    tour.check("chat-options")
    tour.write("Title", "Adding prices", "Enter")
    expect(row(page, "Adding prices")).to_be_visible()
    tour.press(page.get_by_role("button", name="Rename, export"))
    with page.expect_download():
        tour.press("Export Markdown")
    expect(page.locator("#options-dialog")).to_be_hidden()
    tour.press(page.get_by_role("button", name="Rename, export"))
    page.once("dialog", lambda dialog: dialog.accept())
    tour.press("Delete")
    expect(page.locator("#title")).to_have_text("New conversation")
    tour.press("Sign out")
    expect(page.get_by_label("needs an API key")).to_be_focused()


def test_write_compare_and_status(tour):
    page = tour.page
    tour.view("Write")
    tour.check("write-empty")
    tour.write("Your text", "Thank you very mu")
    expect(page.locator("#suggestion")).not_to_be_empty()
    tour.check("write-busy")
    page.keyboard.press("Escape")
    tour.press("New draft")
    tour.tab_to(page.get_by_label("Draft", exact=True))
    page.keyboard.press("ArrowDown")
    expect(page.locator("#editor")).to_have_value("Thank you very mu")

    tour.view("Compare")
    tour.check("compare-empty")
    page.route("**/v1/chat/completions", with_fields(seed=1, ignore_eos=True))
    tour.write("Prompt", "Tell a long story about a lighthouse.")
    tour.press("Write both")
    expect(page.locator("#entropic mark").nth(5)).to_be_visible()
    tour.check("compare-busy")
    page.keyboard.press("Escape")
    expect(page.locator("#entropic .chosen")).to_be_visible()
    tour.tab_to(page.locator("#entropic"))
    for key in ["ArrowLeft"] * 50 + ["ArrowRight"] * 2:
        page.keyboard.press(key)
    expect(page.locator("#entropic mark").nth(2)).to_have_class(re.compile("chosen"))
    tour.check("compare-word")

    tour.view("Status")
    expect(page.locator("#tables")).to_contain_text("Sensors")
    tour.check("status")

    # Every view with the server out of reach.
    page.route(re.compile(r"\d/(health|stats|chat|v1)"), lambda route: route.abort())
    page.route_web_socket("**/ws/autocomplete", lambda socket: socket.close())
    page.reload()
    expect(page.locator("#notice")).to_be_visible()
    expect(page.locator("#status-error")).not_to_be_empty()
    tour.check("status-down")
    tour.view("Compare")
    tour.press("Write both")
    expect(page.locator("#entropic")).to_contain_text("does not answer")
    tour.check("compare-down")
    tour.view("Write")
    tour.write("Your text", "Hello")
    expect(page.locator("#write-note")).to_contain_text("not available")
    tour.check("write-down")
    tour.view("Chat")
    tour.write("Message", "Hello?", "Enter")
    expect(page.locator("#chat-error")).to_contain_text("does not answer")
    tour.check("chat-down")
    tour.press("Discard")
    expect(page.locator(".user")).to_have_count(0)
