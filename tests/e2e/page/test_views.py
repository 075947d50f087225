"""Write, Compare, Status, and the choice of a model."""

import re

from playwright.sync_api import expect

from tests.client.standins import ABSENT, FAILED, hosted
from tests.gateway.running import Rig
from tests.support.browser import HOSTILE, PHONE, answered, ask, button, hold, with_fields
from tests.support.servers import Server
from vinotap.v1.status_pb2 import TASK_EMBED


def server_of(folder, **sources):
    entries = (f'[[models]]\nname = "{name}"\nsource = "{source}"\n' for name, source in sources.items())
    (config := folder / "models.toml").write_text("".join(entries))
    return Server("--config", config)


def test_tab_takes_the_suggestion(page, server):
    page.goto(f"{server.url}/#write")
    page.locator("#editor").press_sequentially("Thank you very mu")
    expect(page.locator("#suggestion")).to_have_text(re.compile("^ch"))
    suggestion = page.locator("#suggestion").text_content()
    page.keyboard.press("Tab")
    expect(page.locator("#editor")).to_have_value(f"Thank you very mu{suggestion}")


def test_compare_marks_each_winner_and_explains_its_columns(page, server):
    page.goto(f"{server.url}/#compare")
    page.route("**/v1/chat/completions", with_fields(seed=1, max_tokens=30))
    button(page, "Write both").click()
    expect(page.locator("#entropic .chosen")).to_be_visible()
    expect(page.locator("#plain")).not_to_be_empty()
    expect(page.locator("#choice dt")).to_have_text(page.locator("#choice th").all_inner_texts()[1:])
    upsets = set()
    for mark in page.locator("#entropic mark", has_text=re.compile(r"\w")).all():
        mark.hover()
        word, likelihood, _, chance = page.locator("#choice .winner td").all_inner_texts()
        assert word == f"\u201c{mark.text_content().strip()}\u201d won"
        reason = page.locator("#candidates p").first.inner_text()
        assert f"from {likelihood} to {chance}" in reason or f"at {chance}" in reason
        is_likeliest = page.locator("#choice tr").nth(1).get_attribute("class") == "winner"
        assert is_likeliest == ("It was the likeliest" in reason) == ("upset" not in mark.get_attribute("class"))
        upsets.add(is_likeliest)
    assert upsets == {True, False}


def test_compare_stops_both_replies(page, server):
    before = server.metric("cancellations_total")
    page.goto(f"{server.url}/#compare")
    page.route("**/v1/chat/completions", with_fields(max_tokens=7000, ignore_eos=True))
    button(page, "Write both").click()
    expect(page.locator(".story")).to_have_text([re.compile(r"\w")] * 2)
    button(page, "Stop").click()
    expect(page.locator(".story .ending")).to_have_text(["Stopped."] * 2)
    expect(button(page, "Write both")).to_be_focused()
    server.assert_serving()
    assert server.metric("cancellations_total") == before + 2


def test_status_charts_each_models_own_replies_and_says_what_they_cover(page, tiny_export, tmp_path):
    with server_of(tmp_path, a=tiny_export, b=tiny_export) as server:
        page.goto(f"{server.ready().url}/#status")
        first, second = (page.locator("#model-cards section").nth(index) for index in range(2))
        expect(first).to_contain_text("No replies yet")
        for model in "aaab":
            server.client.generate_unary("One two three " * 40, model=model, max_tokens=4, ignore_eos=True)
        expect(second).to_contain_text("the last 1 reply, from")
        expect(first).to_contain_text(re.compile("3 completed.*the last 3 replies, from .* ago to .* ago"))
        expect(first.locator("rect")).to_have_count(9)
        replies = [one for one in server.http.get("/stats").json()["replies"] if one["model"] == "a"]
        assert replies[0]["cached_share"] == 0 < replies[1]["cached_share"]
        speed, wait, cached = (sorted(one[name] for one in replies)[1] for name in ("tps", "ttft_ms", "cached_share"))
        medians = [float(re.sub("[^0-9.]", "", text)) for text in first.locator("figure b").all_inner_texts()]
        assert all(abs(shown - true) <= 0.5 for shown, true in zip(medians, (speed, wait, 100 * cached), strict=True))
        expect(page.locator("#tables")).to_contain_text(re.compile("The last 4 replies.*ready.*Perplexity.*pressure"))
        expect(page.locator("#status-view")).not_to_contain_text("last minute")


def test_status_shows_no_old_figures_while_a_poll_hangs(page, server):
    page.goto(f"{server.url}/#status")
    expect(page.locator("#tables")).to_contain_text("Totals")
    hold(page, "**/stats")
    expect(page.locator("#status-error")).to_contain_text("no current figures")
    expect(page.locator("#status-view section")).to_have_count(0)
    page.unroute("**/stats")
    expect(page.locator("#tables")).to_contain_text("Totals")
    hold(page, "**/health")
    expect(page.locator("#notice")).to_have_text("The server does not answer.")
    expect(page.locator("#model")).not_to_contain_text("ready")


def test_choosing_a_model_shows_it_load_and_then_what_it_takes(page, tiny, tmp_path):
    with server_of(tmp_path, text=tiny("qwen3").export, eyes=tiny("llava").export) as server:
        server.ready().client.unload_model("eyes")
        page.goto(server.url)
        selector = page.get_by_role("combobox", name="Model")
        expect(selector.locator("option")).to_have_text(["text", "eyes (not loaded)"])
        expect(page.locator("#model")).to_contain_text("ready \u00b7 takes text, PDFs \u00b7 thinks")
        selector.select_option("eyes")
        held = []
        page.route("**/chat", lambda route: held.append(route))
        with page.expect_request("**/chat"):
            ask(page, "Hi")
        expect(page.locator(".note")).to_have_text("The model is loading\u2026")
        with_fields(max_new_tokens=1)(held[0])
        expect(page.locator("#model")).to_contain_text("ready \u00b7 takes text, images, PDFs")
        answered(page, 1)


def test_the_model_selector_steers_every_view(page):
    with Rig() as rig:
        first = rig.serve(hosted("vectors", task=TASK_EMBED), "a", hosted("a:2", vision=True))
        rig.serve(hosted(HOSTILE, ABSENT), hosted("broken", FAILED, detail=HOSTILE))
        page.set_viewport_size(PHONE)
        page.goto(str(rig.gateway().base_url))
        selector = page.get_by_role("combobox", name="Model")
        expect(selector.locator("option")).to_have_text(["a", "a:2", f"{HOSTILE} (not loaded)", "broken (failed)"])
        expect(page.locator("[name=suffix] option")).to_have_text(["plain", ":entropy"])
        expect(page.locator("#model")).not_to_contain_text("images")
        ask(page, "Hi")
        expect(page.locator(".note")).to_contain_text("tokens")
        selector.press("ArrowDown")
        expect(page.locator("#model")).to_contain_text("images")
        button(page, "Settings").click()
        page.get_by_label("Variant").select_option(":entropy")
        button(page, "Done").click()
        ask(page, "And you?")
        expect(page.locator(".assistant .body")).to_have_text(["a", "a:2"])
        expect(page.locator(".note").last).to_contain_text("a:2")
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
        button(page, "Write both").click()
        expect(page.locator(".story")).to_have_text([HOSTILE] * 2)
        page.get_by_role("link", name="Status").click()
        expect(page.locator("#model-cards section", has_text="vectors")).to_contain_text("embed")
        expect(page.locator("#model-cards section", has_text="broken")).to_contain_text(f"failed: {HOSTILE}")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("window.ran") is None
