"""The trials of a model that generates text."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from vinotap_service.chat.formats.calls import Tool
from vinotap_service.chat.grammar import OutputFormat
from vinotap_service.chat.messages import Message, Picture
from vinotap_service.chat.reply.events import Done, Timing
from vinotap_service.cli.trials import Trials
from vinotap_service.config.schema import SamplingOptions
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.tasks.generate.history import Reply
from vinotap_service.tasks.generate.request import Output, RawPrompt, Request, Templating, ToolUse
from vinotap_service.tasks.generate.task import generate
from vinotap_service.tasks.meter import Meter
from vinotap_service.tasks.model import Caller, ModelCard

_CITY = json.dumps(
    {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 40}},
        "required": ["city"],
        "additionalProperties": False,
    }
)


@dataclass
class _Reply(Reply):
    timing: Timing = field(default_factory=lambda: Timing(0, 0, 0, 0))


def trials(card: ModelCard) -> Trials:
    return {
        "text": _text,
        "picture": _picture if card.vision else None,
        "thinking": _thinking if card.thinking else None,
        "tool call": _tool_call if card.tools else None,
        "schema": _schema,
    }


async def speed(service: Service) -> str:
    prompt = RawPrompt(list(range(100, 100 + min(256, service.host.models[0].card.context_length // 2))))
    timing = (await _ask(service, 64, prompts=[prompt], output=Output(ignore_eos=True))).timing
    reading = len(prompt.content) / timing.ttft_ms * 1000
    return f"{reading:.0f} tokens/s reading a prompt, {timing.tokens_per_second:.1f} tokens/s writing"


async def _text(service: Service) -> tuple[bool, str]:
    reply = await _ask(service, 32, **_question(service, "What is the capital of France?"))
    return "Paris" in reply.text, _describe(reply)


async def _picture(service: Service) -> tuple[bool, str]:
    image, file = Image.new("RGB", (640, 480), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((320, 240), "731", fill="black", font=ImageFont.load_default(160), anchor="mm")
    image.save(file, "PNG")
    reply = await _ask(service, 48, **_question(service, Picture(file.getvalue()), "What number is written here?"))
    return "731" in reply.text, _describe(reply)


async def _thinking(service: Service) -> tuple[bool, str]:
    question = _question(service, "What is 17 + 25?") | {"templating": Templating(True, "low")}
    reply = await _ask(service, 768, **question)
    return bool(reply.reasoning) and "42" in reply.text, _describe(reply)


async def _tool_call(service: Service) -> tuple[bool, str]:
    """The model is left to choose, so that its own format is what gets tried."""
    tool = Tool("get_weather", "Gets the current weather in a city.", _CITY)
    reply = await _ask(service, 96, **_question(service, "What is the weather in Oslo now?"), tool_use=ToolUse((tool,)))
    return any(call.name == tool.name and "Oslo" in call.arguments for call in reply.calls), _describe(reply)


async def _schema(service: Service) -> tuple[bool, str]:
    question = _question(service, "Give the capital of France as JSON.")
    reply = await _ask(service, 96, **question, output=Output(format=OutputFormat("json_schema", _CITY)))
    return json.loads(reply.text).keys() == {"city"}, _describe(reply)


def _question(service: Service, *parts: str | Picture) -> dict[str, Any]:
    if service.host.models[0].card.chat_template:
        return {"messages": [Message("user", parts)], "templating": Templating(enable_thinking=False)}
    return {"prompts": [RawPrompt(f"Q: What is the capital of Italy?\nA: Rome\nQ: {parts[-1]}\nA:")]}


async def _ask(service: Service, max_tokens: int, **fields: Any) -> _Reply:
    request, caller = Request(sampling=SamplingOptions(max_tokens=max_tokens, temperature=0), **fields), Caller()
    async with service.lease(ModelRequest(""), caller) as lease:
        reply, meter = _Reply(), Meter(lease.model, caller, request.budget.arrived)
        async for event in generate(request, lease, caller, service.conversations, meter):
            reply.add(event)
            reply.timing = event.timing if isinstance(event, Done) else reply.timing
    return reply


def _describe(reply: _Reply) -> str:
    said = " ".join(f"{call.name}({call.arguments})" for call in reply.calls) or reply.text
    return f"{reply.timing.ttft_ms:>6.0f} ms to the first token  {said[:60]!r}"
