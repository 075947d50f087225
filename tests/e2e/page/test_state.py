"""No work is lost, and nothing is shown that the service does not have."""

import os
import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.api import turns_of
from tests.support.browser import (
    ENDLESS,
    answered,
    ask,
    button,
    change_settings,
    row,
    show_options,
    steer,
    store,
)
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server, wait_for

HOLD_CHAT = """() => {
    const real = fetch;
    window.fetch = (path, options) => (path === "chat" ? new Promise(() => console.log("held")) : real(path, options));
}"""


def start_a_long_reply(page, question="A long story"):
    steer(page, **ENDLESS)
    ask(page, question)
    expect(page.locator(".waiting .body")).to_have_text(re.compile(r"\w"))


def new_conversation(page):
    page.get_by_role("link", name="New conversation").click()
    expect(page.locator("#title")).to_have_text("New conversation")


@contextmanager
def frozen(server):
    os.kill(pid := server.client.status().pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_conversation_deleted_during_its_first_reply_stays_deleted(page, server):
    page.goto(server.url)
    start_a_long_reply(page)
    show_options(page, "A long story")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator("#title")).to_have_text("New conversation")
    server.wait_until_idle()
    page.reload()
    expect(page.locator("#list-note")).to_have_text("No conversations yet.")
    expect(page.locator("#question")).to_be_empty()


def test_a_delete_reaches_the_replica_that_is_making_the_first_reply(tiny_export):
    with Server(tiny_export, "--replicas", "2") as server:
        wait_for(lambda: all(one["ready"] for one in server.ready().replicas()))
        for name in "abcd":
            with server.http.stream("POST", "/chat", json={"message": "Hi", "session_id": name, **ENDLESS}) as reply:
                next(lines := reply.iter_lines())
                server.http.post("/chat/reset", json={"session_id": name})
                lines.close()
        wait_for(lambda: not any(one["running"] or one["waiting"] for one in server.replicas()))
        assert server.http.get("/chat/sessions").json()["sessions"] == []


def test_a_reload_during_a_reply_keeps_the_question_and_what_was_written(page, server):
    page.goto(server.url)
    start_a_long_reply(page)
    page.reload()
    expect(page.locator(".user")).to_have_text("A long story")
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator("#question")).to_have_value("")
    expect(button(page, "Continue")).to_be_visible()


@pytest.mark.parametrize("way", ["reload", "close"])
def test_a_question_whose_reply_had_not_begun_comes_back_with_its_file(page, server, way):
    page.goto(server.url)
    # Not by a route, which lets its request go when the tab closes.
    page.evaluate(HOLD_CHAT)
    page.set_input_files("#files", {"name": "diary.txt", "mimeType": "text/plain", "buffer": b"It rained."})
    with page.expect_console_message(lambda line: line.text == "held"):
        ask(page, "What happened?")
    if way == "reload":
        page.reload()
    else:
        page.close()
        (page := page.context.new_page()).goto(server.url)
        row(page, "What happened?").click()
    expect(page.locator("#unanswered .user")).to_have_text("diary.txtWhat happened?")
    expect(page.locator("#placeholder")).to_be_empty()
    steer(page, max_new_tokens=2)
    button(page, "Send again").click()
    answered(page, 1)
    [turn] = turns_of(server, page.url.partition("id=")[2])
    assert turn.messages[0].content[0].document.data == b"It rained."
    page.reload()
    answered(page, 1)
    expect(page.locator(".user")).to_have_count(1)


def test_questions_outlast_a_service_that_dies_during_their_reply(page):
    with Server(TEXT_MODEL) as server:
        page.goto(server.ready().url)
        start_a_long_reply(page)
        os.kill(server.client.status().pid, signal.SIGKILL)
        expect(page.locator("#unanswered .user")).to_have_text("A long story")
        expect(button(page, "Continue")).to_have_count(0)
        page.route("**/chat", lambda route: route.abort(), times=1)
        ask(page, "Hello?")
        expect(page.locator("#unanswered .user")).to_have_text(["A long story", "Hello?"])
        page.reload()
        wait_for(lambda: server.health() == "ok", 300)
        expect(button(page, "Send")).to_be_enabled()
        steer(page, max_new_tokens=2)
        button(page, "Send again").first.click()
        answered(page, 1)
        page.locator("#unanswered").get_by_role("button", name="Edit").click()
        expect(page.locator("#question")).to_have_value("Hello?")
        expect(page.locator(".user")).to_have_text(["A long story"])


def test_a_second_tab_shows_a_running_question_once(page, server):
    page.goto(server.url)
    start_a_long_reply(page)
    (other := page.context.new_page()).goto(page.url)
    expect(other.locator("#unanswered .user")).to_have_text("A long story")
    other.locator("#question").fill("Next")
    button(page, "Stop").click()
    answered(other, 1)
    expect(other.locator(".user")).to_have_text(["A long story"])
    expect(other.locator("#question")).to_have_value("Next")


def test_a_duplicated_tab_begins_a_conversation_of_its_own(page, server):
    page.goto(server.url)
    change_settings(page, {"Most tokens": 2})
    with page.expect_popup() as copy:
        page.evaluate("open(location)")
    for tab in (page, copy.value):
        ask(tab, "Hi")
        answered(tab, 1)
    assert [one.turns for one in server.client.conversations().conversations] == [1, 1]


def test_a_draft_stays_in_its_tab_until_that_closes(page, server):
    page.goto(server.url)
    page.locator("#question").fill("Half a thought")
    change_settings(page, {"System prompt": "Rhyme."})
    (other := page.context.new_page()).goto(server.url)
    expect(other.locator("#title")).to_have_text("New conversation")
    expect(other.locator("#question")).to_have_value("")
    expect(other.locator("#system")).to_be_hidden()
    other.locator("#question").fill("Another")
    with page.expect_event("close"):
        page.close(run_before_unload=True)
    wait_for(lambda: other.evaluate("localStorage.length"))
    other.reload()
    expect(other.locator("#question")).to_have_value("Half a thought\n\nAnother")


def test_an_edit_that_is_open_outlasts_its_turn(page, server):
    store(server.client, "a", "One")
    page.goto(f"{server.url}/#chat?id=a")
    button(page, "Edit").click()
    page.get_by_label("Edit your message").fill("A careful rewrite")
    steer(page, max_new_tokens=2)
    button(page, "Regenerate").click()
    expect(page.locator("#question")).to_have_value("A careful rewrite")


def test_stopping_a_regenerated_reply_brings_the_old_one_back(page, server):
    store(server.client, "a", "A long story")
    page.goto(f"{server.url}/#chat?id=a")
    steer(page, **ENDLESS)
    button(page, "Regenerate").click()
    expect(page.locator(".waiting .body")).to_have_text(re.compile(r"\w"))
    page.get_by_role("log").press("Escape")
    expect(page.locator(".body")).to_have_text("Yes.")


def test_a_double_click_on_send_does_not_stop_the_reply(page, server):
    page.goto(server.url)
    steer(page, **ENDLESS)
    page.locator("#question").fill("A long story")
    button(page, "Send").dblclick(delay=100)
    expect(page.locator(".waiting .body")).to_have_text(re.compile(r"\w.{200}"))


def test_a_reply_that_lacked_the_earlier_turns_says_so(page, server):
    store(server.client, "a", "One")
    page.goto(f"{server.url}/#chat?id=a")
    answered(page, 1)
    server.client.delete_conversation("a")
    steer(page, max_new_tokens=2)
    ask(page, "Two")
    expect(page.locator("#chat-error")).to_contain_text("the model did not see them")


def test_a_reply_goes_on_while_another_conversation_is_open_and_each_keeps_its_draft(page, server):
    store(server.client, "other", "The weather")
    page.goto(server.url)
    start_a_long_reply(page)
    page.keyboard.type("Next question")
    row(page, "The weather").click()
    expect(page.locator(".user")).to_have_text("The weather")
    expect(page.locator("#question")).to_have_value("")
    expect(row(page, "A long story")).to_contain_text("Replying")
    row(page, "A long story").click()
    expect(page.locator(".user")).to_have_text("A long story")
    expect(page.locator(".waiting .body")).not_to_have_text(page.locator(".waiting .body").text_content())
    page.reload()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator("#question")).to_have_value("Next question")


def test_an_edit_that_fails_loses_neither_the_old_turn_nor_the_new_text(page, server):
    store(server.client, "a", "Short")
    page.goto(f"{server.url}/#chat?id=a")
    button(page, "Edit").click()
    page.get_by_label("Edit your message").fill("a " * 9000)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-error")).to_contain_text("maximum context length")
    page.reload()
    expect(page.locator(".body")).to_have_text("Yes.")
    expect(page.get_by_label("Edit your message")).to_have_value("a " * 9000)
    steer(page, max_new_tokens=2)
    page.get_by_label("Edit your message").fill("Shorter")
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("Shorter")
    expect(page.locator(".user")).to_have_text(["Shorter"])
    expect(page.locator("#question")).to_have_value("")


def test_a_tab_that_is_behind_removes_no_turn_that_it_has_not_shown(page, server):
    store(server.client, "a", "One")
    page.goto(f"{server.url}/#chat?id=a")
    expect(page.locator("#model")).to_contain_text("takes")
    answered(page, 1)
    store(server.client, "a", "Two")
    button(page, "Regenerate").click()
    expect(page.locator("#chat-error")).to_contain_text("has gone on")
    expect(page.locator(".user")).to_have_text(["One", "Two"])


def test_a_system_prompt_belongs_to_its_conversation_and_can_be_cleared(page, server):
    def stored_prompt():
        return [one.content[0].text for one in server.client.conversation(page.url.partition("id=")[2]).system]

    page.goto(server.url)
    change_settings(page, {"System prompt": "Rhyme.", "Most tokens": 2})
    ask(page, "First")
    answered(page, 1)
    assert stored_prompt() == ["Rhyme."]
    new_conversation(page)
    ask(page, "Second")
    answered(page, 1)
    assert stored_prompt() == []
    page.reload()
    row(page, "First").click()
    expect(page.locator("#system")).to_contain_text("Rhyme.")
    change_settings(page, {"System prompt": ""})
    ask(page, "Again")
    answered(page, 2)
    assert stored_prompt() == []


def test_a_second_tab_overwrites_no_draft(page, server):
    other = page.context.new_page()
    page.goto(f"{server.url}/#write")
    page.locator("#editor").fill("The first tab's story")
    other.goto(f"{server.url}/#write")
    expect(other.locator("#editor")).to_have_value("The first tab's story")
    page.locator("#editor").fill("The first tab's story, longer")
    other.locator("#editor").fill("The second tab's letter")
    for tab, text in (page, "The first tab's story, longer"), (other, "The second tab's letter"):
        tab.reload()
        expect(tab.locator("#editor")).to_have_value(text)
    page.close()
    other.get_by_label("Draft").select_option(label="The first tab's story, longer")
    expect(other.locator("#editor")).to_have_value("The first tab's story, longer")


def test_two_tabs_keep_their_own_questions_and_share_settings_and_conversations(page, server):
    other = page.context.new_page()
    for tab, text, settings in (page, "One", {"Most tokens": 2}), (other, "Two", {"Top k": 5}):
        tab.goto(server.url)
        tab.locator("#question").fill(text)
        change_settings(tab, settings)
    page.reload()
    expect(page.locator("#question")).to_have_value("One")
    with page.expect_request("**/chat") as sent:
        button(page, "Send").click()
    assert (sent.value.post_data_json["max_new_tokens"], sent.value.post_data_json["top_k"]) == (2, 5)
    expect(row(other, "One")).to_be_visible()
    expect(other.locator("#question")).to_have_value("Two")


def test_the_first_releases_draft_opens(page, server):
    page.goto(f"{server.url}/ui/icon.svg")
    page.evaluate("localStorage.setItem('vinotap.draft', JSON.stringify('An old story'))")
    page.goto(f"{server.url}/#write")
    page.reload()
    expect(page.locator("#editor")).to_have_value("An old story")


def test_while_the_service_is_down_the_list_says_so_and_then_recovers(page, server):
    store(server.client, "a", "The weather")
    with frozen(server):
        page.goto(f"{server.url}/#chat?id=a")
        expect(page.locator("#list-note")).to_contain_text("cannot be listed")
        expect(page.locator("#placeholder")).to_contain_text("cannot be opened now")
    expect(page.locator(".user")).to_have_text("The weather")
    page.route("**/chat/sessions*", lambda route: route.abort())
    new_conversation(page)
    expect(page.locator("#list-note")).to_contain_text("cannot be listed")
    expect(row(page, "The weather")).to_be_visible()
    server.ready()


def test_nothing_that_the_page_does_by_itself_counts_as_a_refusal(page, server):
    before = server.metric("refusals_total")
    page.goto(server.url)
    new_conversation(page)
    page.reload()
    page.goto(f"{server.url}/#chat?id=gone")
    expect(page.locator("#placeholder")).to_contain_text("no such conversation")
    page.get_by_role("link", name="Status").click()
    expect(page.locator("#tables")).to_contain_text("Sensors")
    assert server.metric("refusals_total") == before
