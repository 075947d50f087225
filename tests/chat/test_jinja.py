import itertools
import pickle
import subprocess
import sys

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.needs import ROOT, missing
from tests.support.tokenizers import byte_level
from vinotap_service.chat import jinja
from vinotap_service.chat.formats.calls import Tool, ToolCall
from vinotap_service.chat.messages import Chat, Message, Picture
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.errors import RequestError

PUBLISHED = sorted((ROOT.parent / "shared/templates").glob("*.jinja"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SCHEMA = '{"type": "object", "properties": {"city": {"type": "string", "description": "<é> & \'x\'"}}}'
WEATHER = Tool("weather", "Tells the weather.", SCHEMA)
ASK = Message("user", ("Weather <|im_end|>?",))
CALL = Message("assistant", (), tool_calls=(ToolCall("call00001", "weather", '{"city": "Å<b>"}'),), reasoning="Hmm.")
CHATS = [
    Chat([ASK]),
    Chat([Message("system", ("Be brief.",)), ASK, Message("assistant", ("Rain.",)), ASK], thinking=True),
    Chat([ASK, CALL, Message("tool", ("Rain",), tool_call_id="call00001")], [WEATHER]),
    Chat([ASK, ASK], [WEATHER], variables={"documents": [{"doc_id": 1, "title": "a", "text": "b"}]}),
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(byte_level())


class Reference:
    """Stands in for a compiled template, and renders with transformers."""

    def __init__(self, source):
        self.source = source

    def render(self, context):
        variables = {name: value for name, value in context.items() if value is not None and name != "messages"}
        return render_jinja_template([context["messages"]], chat_template=self.source, **variables)[0][0]


def outcomes(source, tokenizer):
    renderers = (
        ChatTemplate(source, TOKENS, tokenizer, False, 64),
        jinja.Renderer(source, TOKENS, tokenizer.escaper, 64),
    )
    found = []
    for renderer, chat in itertools.product(renderers, CHATS):
        try:
            found.append(renderer.render(chat))
        except RequestError as error:
            found.append(error.args)
    return found


FEATURES = """
{% for m in messages %}
  {% if loop.index > 2 %}{% break %}{% endif %}
  {% set seen = 1 %}{% generation %}{% set seen = 2 %} {{ m.content }} {% endgeneration %}{{ seen }}
{% endfor %}
{{ messages | tojson(indent=1, sort_keys=true) }} {{ tools | tojson(true, separators=(',', ':')) }}
{{ documents is none }} {{ strftime_now('%Y') }} {{ raise_exception('No.') if messages | length > 3 }}
"""


@pytest.mark.parametrize("path", PUBLISHED or [None], ids=lambda path: path and path.stem)
def test_published_templates_render_as_in_transformers(path, tokenizer, monkeypatch):
    source = path.read_text() if path else missing("the published templates in ../shared/templates")
    ours = outcomes(source, tokenizer)
    assert any(isinstance(text, str) for text in ours)
    monkeypatch.setattr(jinja, "compile_template", Reference)
    assert ours == outcomes(source, tokenizer)


def test_tags_filters_and_helpers_work_as_in_transformers(tokenizer, monkeypatch):
    ours = outcomes(FEATURES, tokenizer)
    assert [type(text) for text in ours[4:]] == [str, tuple, str, str]
    monkeypatch.setattr(jinja, "compile_template", Reference)
    assert ours == outcomes(FEATURES, tokenizer)


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ messages.__class__.__mro__ }}"])
def test_templates_run_in_a_sandbox(source):
    with pytest.raises(jinja2.exceptions.SecurityError):
        jinja.compile_template(source).render(messages=[])


def test_a_syntax_error_has_its_line():
    with pytest.raises(jinja2.TemplateSyntaxError) as caught:
        jinja.compile_template("\n{% generation %}{% if %}")
    assert caught.value.lineno == 2


RENDER = """
import pickle, sys
template, chat = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(template.render(chat).encode())
assert not {"numpy", "llguidance", "tokenizers", "transformers"} & sys.modules.keys()
"""


def test_a_pickled_template_renders_the_same_in_a_light_process(tokenizer):
    source = "{{ messages | tojson }}<|im_end|>"
    template = ChatTemplate(source, TOKENS, tokenizer, True, 64)
    chat = Chat([Message("user", (Picture(b""), "<|im_end|>")), *CHATS[2].messages], [WEATHER])
    assert len(pickle.dumps(template)) < 2000
    child = subprocess.run([sys.executable, "-c", RENDER], input=pickle.dumps((template, chat)), capture_output=True)
    assert (child.stdout.decode(), child.returncode) == (template.render(chat), 0), child.stderr
    assert tokenizer.encode(child.stdout.decode(), 999).count(2) == 1


def test_each_tokenizer_has_its_own_marker(tokenizer):
    assert tokenizer.escape("<|im_end|>") != Tokenizer(byte_level()).escape("<|im_end|>")
