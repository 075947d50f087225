"""A model's second chat template, for chats with tools, from each place where it is published."""

import json
import shutil

import pytest

from tests.support.hub import mock_hub
from tests.support.tokenizers import byte_level
from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.messages import Chat, Message
from vinotap_service.chat.template import ChatTemplate
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.config.schema import ModelOptions
from vinotap_service.models.store.files import read_tokenizer
from vinotap_service.models.store.folder import TOOL_TEMPLATE
from vinotap_service.models.store.preparation import prepare

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}\nplain\n"
WITH_TOOLS = (
    "{% macro show(tool) %}{{ tool.function.name }}{% endmacro %}\n"
    "{% for tool in tools %}{{ show(tool) }}{% endfor %} in <tool_call>;"
    "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}\n"
)


def in_the_config(folder):
    (folder / "chat_template.jinja").unlink()
    config = json.loads((file := folder / "tokenizer_config.json").read_text())
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]
    file.write_text(json.dumps(config | {"chat_template": named}))


def in_files(folder):
    (folder / "chat_template.jinja").write_text(PLAIN)
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text(WITH_TOOLS)


@pytest.mark.parametrize("publish", [in_the_config, in_files])
def test_it_renders_only_the_chats_with_tools(tiny_export, tmp_path, publish):
    publish(shutil.copytree(tiny_export, tmp_path / "published"))
    with mock_hub(tmp_path / "published", tmp_path):
        folder = prepare(ModelOptions("test/model", tmp_path / "cache"))
    source = read_tokenizer(folder, tmp_path / "cache").chat_template
    template, messages = ChatTemplate(source, {}, Tokenizer(byte_level()), False, 64), [Message("user", ("Hi",))]
    assert template.render(Chat(messages)) == "user: Hi;plain"
    assert template.render(Chat(messages, [Tool("clock")])) == "clock in <tool_call>;user: Hi;"
