"""A real Chromium, and the things that a person does on the web page."""

import json
import re
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

import vinotap
from tests.support.needs import program

HOSTILE = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> [a](javascript:alert(1))"
PHONE = {"width": 360, "height": 700}
# For `steer`: a reply that runs for minutes.
ENDLESS = {"guided_regex": "([a-z]+ ){9000}", "max_new_tokens": 7000}

expect.set_options(timeout=90_000)


@contextmanager
def chromium():
    # A tone stands in for the microphone, and vinotap.test for a server on another machine, which is not "secure".
    flags = ["--use-fake-device-for-media-stream", "--host-resolver-rules=MAP vinotap.test 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@contextmanager
def watched_page(browser, **options):
    """Fails if a script does, or if any tab asks for something from outside."""
    with browser.new_context(**options) as context:
        faults, own = [], re.compile(r"(blob:)?http://(127\.0\.0\.1|vinotap\.test):|data:")
        context.set_default_timeout(90_000)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("request", lambda request: own.match(request.url) or faults.append(request))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield context.new_page()
        assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, text):
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def answered(page, turns):
    expect(page.locator(".assistant:not(.waiting)")).to_have_count(turns)
    expect(button(page, "Send")).to_be_visible()


def with_fields(**fields):
    """A route's handler that adds fields to a request's JSON."""
    return lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields))


def steer(page, **fields):
    """Adds fields to the next /chat request, such as a `guided_choice` that makes the real model say a given text."""
    page.route("**/chat", with_fields(**fields), times=1)


def hold(page, address):
    """Leaves requests without an answer, as a stalled network does, until `page.unroute`."""
    page.route(address, lambda route: None)


def change_settings(page, fields):
    button(page, "Settings").click()
    for label, value in fields.items():
        page.get_by_label(label).fill(str(value))
    button(page, "Done").click()


def row(page, title):
    return page.locator("#conversations").get_by_role("link", name=title)


def show_options(page, title):
    page.get_by_role("button", name=f"Rename, export or delete: {title}").click()


def store(client, name, question, reply="Yes.", **options):
    """Stores a turn with a given reply."""
    said = {"choice": {"values": [reply]}}
    client.generate_unary([vinotap.user(question)], conversation_id=name, output_format=said, **options)


def sign_in(page, key):
    page.get_by_label("needs an API key").fill(key)
    page.keyboard.press("Enter")
