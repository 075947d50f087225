"""The page of a server with API keys."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import answered, ask, button, change_settings, row, sign_in
from tests.support.servers import Server


@pytest.fixture(scope="module")
def locked(tiny_export):
    keys = "--api-key", "ann:secret?>", "--api-key", "ann:another", "--api-key", "bob:hunter2"
    with Server(tiny_export, *keys, "--enable-thinking") as server:
        yield server.ready()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("wrong", "does not know that key"),
        ("secret\u2026", "U+2026"),
        ("se\u200bcret?>", "U+200B"),
        ("\u00e9", "U+00E9"),
    ],
)
def test_a_bad_key_is_named_and_the_right_one_then_works(page, locked, key, message):
    page.goto(locked.url)
    sign_in(page, key)
    expect(page.locator("#login-error")).to_contain_text(message)
    sign_in(page, " secret?> ")
    expect(page.locator("#question")).to_be_focused()


@pytest.mark.parametrize(("key", "message"), [("revoked", "no longer takes"), ("\u043a\u043b\u044e\u0447", "U+043A")])
def test_a_saved_key_that_cannot_work_neither_locks_the_page_nor_leaves_its_draft_to_the_next(
    page, locked, key, message
):
    page.goto(f"{locked.url}/ui/icon.svg")
    page.evaluate("key => localStorage.setItem('vinotap.key', JSON.stringify(key))", key)
    page.evaluate("localStorage.setItem('vinotap.draft', JSON.stringify('Of the first release'))")
    page.goto(f"{locked.url}/#write")
    expect(page.locator("#login-error")).to_contain_text(message)
    sign_in(page, "hunter2")
    expect(page.locator("#editor")).to_be_visible()
    expect(page.locator("#editor")).to_have_value("")


def test_the_first_releases_key_and_draft_still_work(page, locked):
    page.goto(f"{locked.url}/ui/icon.svg")
    page.evaluate("""Object.assign(localStorage, {"vinotap.key": '"hunter2"', "vinotap.draft": '"Old"'})""")
    page.goto(f"{locked.url}/#write")
    expect(page.locator("#editor")).to_have_value("Old")


def test_signing_out_leaves_nothing_for_the_next_tenant_in_any_tab(page, locked):
    def switch_to(key):
        button(page, "Sign out").click()
        expect(other.get_by_label("needs an API key")).to_be_visible()
        assert page.evaluate("localStorage.getItem('vinotap.key')") is None
        sign_in(page, key)
        expect(other.locator("#editor")).to_be_visible()

    page.goto(locked.url)
    sign_in(page, "secret?>")
    change_settings(page, {"Most tokens": 2})
    ask(page, "Ann's question")
    answered(page, 1)
    page.get_by_role("link", name="New conversation").click()
    expect(page.locator(".user")).to_have_count(0)
    change_settings(page, {"System prompt": "Ann's prompt"})
    page.locator("#question").fill("Ann's next question")
    (other := page.context.new_page()).goto(f"{locked.url}/#write")
    other.locator("#editor").fill("Ann's story")
    other.set_input_files("#files", {"name": "Ann.txt", "mimeType": "text/plain", "buffer": b"Unsent"})
    other.on("dialog", lambda dialog: dialog.dismiss())  # would stay on the page, if it asked

    switch_to("hunter2")
    expect(page.locator("#list-note")).to_have_text("No conversations yet.")
    for tab in (page, other):
        assert "Ann" not in tab.evaluate(
            "[...document.querySelectorAll('body, textarea')].map(n => n.value ?? n.textContent).join()"
        )

    switch_to("another")
    expect(row(page, "Ann's question")).to_be_visible()
    expect(page.locator("#question")).to_have_value("Ann's next question")
    expect(other.locator("#editor")).to_have_value("Ann's story")


def test_loading_settings_suggestions_and_folded_reasoning(page, locked):
    loading = {"status": "loading", "detail": "Compiling"}
    page.route("**/health", lambda route: route.fulfill(json=loading))
    page.goto(locked.url)
    expect(page.locator("#notice")).to_contain_text("loading. Compiling")
    page.unroute("**/health")
    sign_in(page, "secret?>")
    expect(page.locator("#model")).to_contain_text("thinks")
    button(page, "Settings").click()
    page.get_by_label("Most tokens").fill("7")
    page.get_by_label("Think before").check()
    button(page, "Done").click()
    ask(page, "Hi")
    expect(page.locator(".note")).to_contain_text("7 tokens")
    page.get_by_role("link", name="Write").click()
    page.locator("#editor").press_sequentially("Hi")
    expect(page.locator("#suggestion")).not_to_be_empty()
    thought = [{"role": "user", "content": "Think."}]
    body = {"messages": thought, "conversation_id": "thought", "max_tokens": 9, "guided_choice": ["a"]}
    locked.http.post("/v1/chat/completions", json=body, headers={"Authorization": "Bearer secret?>"})
    page.goto(f"{locked.url}/#chat?id=thought")
    expect(page.locator(".user")).to_have_text("Think.")
    expect(page.locator(".assistant details div")).not_to_be_empty()
    expect(page.locator(".assistant details div")).to_be_hidden()
    page.locator(".assistant summary").click()
    expect(page.locator(".assistant details div")).to_be_visible()
