"""The web page with a long conversation, in a Chromium that shares the machine's cores with the model."""

import asyncio
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.benchmarks.report import section, show, show_ratio
from tests.support.browser import answered, ask, chromium, steer, watched_page
from tests.support.models import PROSE, TEXT_MODEL
from tests.support.servers import Server
from vinotap_service.chat.messages import Message
from vinotap_service.config.schema import StoreOptions
from vinotap_service.conversations import records
from vinotap_service.conversations.sqlite import SqliteStore
from vinotap_service.conversations.store import Head, Key

TURNS, IN_THE_PROMPT, NEW_TOKENS = 500, 2, 300
CODE = "def mean(values):\n    # None for no values\n    return sum(values) / len(values) if values else None\n"
# From the start of the navigation to the frame that shows the last reply with its formatting, or that has all turns.
UNTIL_OPEN = """([turns, isWhole]) => new Promise((resolve) => {
    const all = document.getElementsByClassName("turn");
    const isOpen = () => (isWhole ? all.length === turns : all[all.length - 1]?.querySelector("pre span"));
    const look = () => (isOpen() ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look));
    look();
})"""
RECORD_FRAMES = """() => {
    const stop = document.querySelector("#stop");
    const note = (time) => (stop.hidden || frameTimes.push(time), requestAnimationFrame(note));
    window.frameTimes = [];
    requestAnimationFrame(note);
}"""


async def _fill(data_dir, name, turns):
    """Each reply has about 1,100 characters: a heading, prose, a list and code."""
    store, head = SqliteStore(StoreOptions(data_dir)), Head(name)
    for number in range(1, turns + 1):
        prose = PROSE[number * 20 :][:900].replace("`", "")
        reply = (
            f"## Answer {number}\n{prose[:700]}\n\n- **One:** {prose[700:800]}\n- {prose[800:]}\n\n```python\n{CODE}```"
        )
        said = [Message("user", (f"Question {number}?",))], Message("assistant", (reply,))
        dropped = max(number - IN_THE_PROMPT, 0)
        turn = records.Turn(str(number), "", *said, "stop", {}, number, dropped)
        old, head = head, Head(name, str(number), number, dropped, title=name, active_at=time.time())
        await store.append(Key("", name), old.version, head, turn.id, records.write_turn(turn))


def _measure(browser, server, name, turns):
    with watched_page(browser) as page:
        page.goto(f"{server.url}/#chat?id={name}", wait_until="commit")
        opened = [page.evaluate(UNTIL_OPEN, [turns, is_whole]) for is_whole in (False, True)]
        expect(page.locator("#model")).to_contain_text("takes")
        page.evaluate(RECORD_FRAMES)
        steer(page, guided_regex="(- \\*\\*[a-z]{3,9}\\*\\*( [a-z]{2,9}){9}\n){900}", max_new_tokens=NEW_TOKENS)
        ask(page, "Go on.")
        # Playwright's own polling walks the whole page, which would be most of the load.
        page.evaluate("new Promise((done) => setInterval(() => document.querySelector('#stop').hidden && done(), 500))")
        gaps = np.diff(page.evaluate("frameTimes"))
        answered(page, turns + 1)
    return *opened, 1000 / gaps.mean(), np.percentile(gaps, 99), server.client.stats().recent[-1].tokens_per_second


def long_conversation(rounds):
    runs = {IN_THE_PROMPT: [], TURNS: []}
    with tempfile.TemporaryDirectory() as folder:
        for number, turns in product(range(rounds), runs):
            asyncio.run(_fill(Path(folder), f"{turns}-{number}", turns))
        # Without speculation, whose gain depends on the text.
        with Server(TEXT_MODEL, "--speculation", "false", VINOTAP_DATA_DIR=folder) as server, chromium() as browser:
            for number, turns in product(range(rounds), runs):
                runs[turns].append(_measure(browser, server.ready(), f"{turns}-{number}", turns))
    section(f"135M, the web page: opening a conversation, and then a reply of {NEW_TOKENS} tokens")
    figures = {
        "opening": "ms",
        "until all turns are there": "ms",
        "frames": "a second",
        "99th percentile between frames": "ms",
        "the reply": "tokens/s",
    }
    for index, (label, unit) in enumerate(figures.items()):
        for turns, rows in runs.items():
            show(f"{label}, {turns} turns", [row[index] for row in rows], unit)
    show_ratio("the reply's speed, long / short", *([row[-1] for row in runs[one]] for one in (TURNS, IN_THE_PROMPT)))
