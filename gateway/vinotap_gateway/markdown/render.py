"""Markdown to HTML that holds no markup from the text, runs nothing and loads nothing."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

_DEEPEST = 50
_LINK = re.compile("https?://|mailto:", re.IGNORECASE)
# Latin, Greek and Cyrillic only: scripts without spaces, such as Chinese, have all of their emphasis between letters.
_OPERAND = "0-9A-Za-z\u00b2\u00b3\u00c0-\u04ff"
_PRODUCT_OR_POWER = re.compile(rf"(?<=[{_OPERAND})\]])\*\*?(?=[{_OPERAND}(\[])")
_LANGUAGES = {alias for _, aliases, *_ in get_all_lexers(plugins=False) for alias in aliases}
_FORMATTER = HtmlFormatter[str](nowrap=True)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


def _arithmetic(state: StateInline, silent: bool) -> bool:
    """Keeps the stars of 2*3*4 and x**2, which CommonMark takes for emphasis, unless they end one."""
    if not (stars := _PRODUCT_OR_POWER.match(state.src, state.pos, state.posMax)):
        return False
    last = next((one for one in reversed(state.delimiters) if one.marker == ord("*")), None)
    if last and last.open and not last.close and last.length == len(stars[0]):  # as in *Nature*[1]
        return False
    if not silent:
        state.pending += stars[0]
    state.pos = stars.end()
    return True


def _highlighted(code: str, language: str, attributes: str) -> str:
    """Empty for a language that is not known, whose code the parser then escapes."""
    if language.lower() not in _LANGUAGES:
        return ""
    return highlight(code, get_lexer_by_name(language, stripnl=False), _FORMATTER)


_PARSER = _Parser("commonmark", {"html": False, "breaks": True, "maxNesting": _DEEPEST, "highlight": _highlighted})
# An image would be fetched from outside, and a reference's definition, such as a list of sources, would be hidden.
_PARSER.enable(["table", "strikethrough"]).disable(["image", "reference"])
_PARSER.inline.ruler.before("emphasis", "arithmetic", _arithmetic)


def render(text: str) -> str | None:
    """None if blocks are nested so deep that the parser leaves text out."""
    tokens = _PARSER.parse(text)
    if any(token.level >= _DEEPEST - 1 for token in tokens):
        return None
    for token in tokens:
        _adapt(token)
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _adapt(token: Token) -> None:
    if style := token.attrs.pop("style", None):  # a column's alignment; the page's security policy allows no style
        token.attrSet("class", str(style).removeprefix("text-align:"))
    for link in (child for child in token.children or () if child.type == "link_open"):
        # An empty address would lead to the page itself.
        link.attrs = link.attrs | {"target": "_blank", "rel": "noreferrer"} if link.attrs["href"] else {}
