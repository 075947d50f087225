"""The Markdown of the web page's replies."""

import random
from html.parser import HTMLParser

import psutil
import pytest

from tests.gateway.running import Rig
from tests.support.servers import is_gone
from vinotap_gateway.markdown.render import render

TAGS = "p br hr h1 h2 h3 h4 h5 h6 em strong s code pre span a ul ol li blockquote table thead tbody tr th td"
PIECES = [
    *("<script>", "<img src=x onerror=a()>", "<!--", "</pre>", "&lt;", '"', "'", "javascript:a()", "http://a"),
    *("<", ">", "[", "](", ")", "![", "*", "**", "`", "~~", "\\"),
    *("\n", "\n\n", " ", "\n```", "html\n", "python\n", "\n> ", "\n- ", "\n# ", "\n|a|\n|:-|\n|", "\0", "x"),
]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "text",
    [
        *("2*3*4", "2 * 3 * 4", "a*b*c", "(a+b)*(c+d)*e", "x[i]*y[j]*z", "x**2 + y**2", "2*-3*4", "\u03c0*r*r"),
        *("2**n + 3**m", "x**y and a**b"),
        *("snake_case_name", "**never closed", "[a](javascript:alert(1))", "[a](//host)", "[1]: https://a.example"),
    ],
)
def test_what_is_no_markup_stays_as_it_was_written(text):
    assert render(text) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("*a* and **2*3**", "<em>a</em> and <strong>2*3</strong>"),
        ("*Nature*[1], **A**rt, 2*3*4", "<em>Nature</em>[1], <strong>A</strong>rt, 2*3*4"),
        ("**Step 1**: (*so*)", "<strong>Step 1</strong>: (<em>so</em>)"),
        ("\u8fd9\u662f*\u91cd*\u70b9", "\u8fd9\u662f<em>\u91cd</em>\u70b9"),
        ("![a](https://b)", '!<a href="https://b" target="_blank" rel="noreferrer">a</a>'),
    ],
)
def test_emphasis_and_links(text, html):
    assert render(text) == f"<p>{html}</p>\n"


@pytest.mark.parametrize("language", ["python", "Python", "no-such-language", ""])
def test_code_keeps_its_text_and_is_highlighted_if_its_language_is_known(language):
    code = "\ndef f():\n\treturn '<b>' * 2\n\n"
    parsed = Parsed(render(f"```{language}\n{code}```"))
    assert parsed.text == f"{code}\n"
    assert (("span", {"class": "k"}) in parsed.tags) == (language.lower() == "python")


def test_text_that_is_nested_too_deep_is_not_left_out():
    for depth in range(1, 120):
        for mark in ("> ", "- "):
            assert "deep" in (render(f"{mark * depth}deep") or "deep")
    assert "deep" in render(f"{'> ' * 10}deep")


def test_no_text_gives_markup_that_runs_or_loads_anything():
    rng, seen = random.Random(0), set()
    for _ in range(3000):
        for tag, attributes in Parsed(render("".join(rng.choices(PIECES, k=rng.randint(1, 25))))).tags:
            seen.add(tag)
            assert tag in TAGS.split()
            assert set(attributes) <= {"class", "href", "title", "target", "rel", "start"}
            assert attributes.get("href", "http://").startswith("http://")
    assert {"a", "span", "th", "strong"} <= seen


def renderers():
    return [
        child
        for child in psutil.Process().children()
        if not is_gone(child) and "vinotap_gateway.markdown" in child.cmdline()
    ]


def test_the_route_gives_up_on_a_slow_text_and_outlives_its_process():
    with Rig() as rig:
        rig.serve("a")
        http = rig.gateway(keys=["ann"], max_values=10**6)
        assert http.post("/markdown", json={"text": "*a*"}).status_code == 401

        def html_of(text):
            return http.post("/markdown", json={"text": text}, headers={"authorization": "Bearer ann"}).json()

        assert html_of("[" * 240_000) == {"html": None}
        assert html_of("*\u00e9*") == {"html": "<p><em>\u00e9</em></p>\n"}
        [process] = renderers()
        process.kill()
        process.wait()
        assert html_of("b") == {"html": "<p>b</p>\n"}
        assert html_of("a" * 250_001)["error"]["param"] == "text"
    assert renderers() == []
