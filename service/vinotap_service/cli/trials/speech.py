"""The trial of a speech model, on a synthesized phrase."""

import io
import re
import time
import wave

from vinotap_service.cli.trials import Trials
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.media.audio import RATE, Samples
from vinotap_service.models.speech.sample import PHRASE, sample_speech
from vinotap_service.models.tasks import Task
from vinotap_service.tasks.model import Caller, ModelCard
from vinotap_service.tasks.transcribe.events import Segment
from vinotap_service.tasks.transcribe.model import SpeechModel
from vinotap_service.tasks.transcribe.task import Request, transcribe


def trials(card: ModelCard) -> Trials:
    return {"speech": _phrase}


async def speed(service: Service) -> str:
    began, samples = time.monotonic(), sample_speech()
    await _transcribe(service, samples)
    return f"{1000 * (time.monotonic() - began):.0f} ms for a phrase of {len(samples) / RATE:.1f} s"


async def _phrase(service: Service) -> tuple[bool, str]:
    text = await _transcribe(service, sample_speech())
    return _words(text) == _words(PHRASE), repr(text[:60])


async def _transcribe(service: Service, samples: Samples) -> str:
    caller = Caller()
    async with service.lease_task(Task.TRANSCRIBE, SpeechModel, ModelRequest(""), caller) as model:
        events = transcribe(Request(_wav(samples), language="en"), model, caller)
        return "".join([event.text async for event in events if isinstance(event, Segment)]).strip()


def _wav(samples: Samples) -> bytes:
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, samples.itemsize, RATE, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())
    return data.getvalue()


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
