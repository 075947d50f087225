"""Transcribes the recordings in a chat, and remembers the transcripts, since most clients send the history again."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache

from vinotap_service.chat.messages import Recording, parts_of
from vinotap_service.errors import Reason, RequestError
from vinotap_service.media.fetching import Fetcher
from vinotap_service.processes.threads import on_thread
from vinotap_service.resources import MIB
from vinotap_service.tasks.generate.request import Request
from vinotap_service.tasks.model import Caller
from vinotap_service.tasks.transcribe import task
from vinotap_service.tasks.transcribe.events import Segment, TranscriptionDone
from vinotap_service.tasks.transcribe.model import SpeechModel

SpeechLease = Callable[[], AbstractAsyncContextManager[SpeechModel]]

_CACHE_BYTES, _ENTRY_BYTES = 4 * MIB, 512
_NO_SPEECH = "[a recording with no speech]"


class _Transcript(NamedTuple):
    text: str
    warnings: tuple[str, ...]
    field: str  # the one that the warnings name


class VoiceNotes:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._cache: LRUCache[object, _Transcript] = LRUCache(_CACHE_BYTES, lambda one: len(one.text) + _ENTRY_BYTES)

    async def transcribed(self, request: Request, caller: Caller, lease: SpeechLease) -> Request:
        """Call it before the chat's model is leased: there may be room for only one model, or one more request."""
        heard, model = list[Recording](), None
        async with AsyncExitStack() as held, request.budget.waiting_for("its recordings to be transcribed"):
            for recording in parts_of(request.messages, Recording):
                if not (transcript := self._cache.get(await _key_of(recording, caller))):
                    model = model or await _enter(held, lease, recording.field)
                    caller.is_admitted = True
                    transcript = await self._transcribe(recording, model, caller)
                warnings = tuple(one.replace(transcript.field, recording.field) for one in transcript.warnings)
                heard.append(replace(recording, transcript=transcript.text, warnings=warnings))
        done = iter(heard)
        return replace(request, messages=[one.map_parts(Recording, lambda _: next(done)) for one in request.messages])

    async def _transcribe(self, recording: Recording, model: SpeechModel, caller: Caller) -> _Transcript:
        [data], field = await self._fetcher.fetch([recording]), recording.field
        key = await _key_of(recording, caller) or await _key_of(replace(recording, source=data), caller)
        if known := self._cache.get(key):
            return known
        pieces, warnings = [], []
        language = f"{field}.language"
        request = task.Request(data, recording.language, audio_field=field, language_field=language, priority=0)
        async with aclosing(task.transcribe(request, model, caller)) as events:
            async for event in events:
                if isinstance(event, Segment):
                    pieces.append(event.text)
                elif isinstance(event, TranscriptionDone):
                    warnings = event.warnings
        if not (text := "".join(pieces).strip()):
            text, warnings = _NO_SPEECH, warnings or [f"{field} has no speech."]
        transcript = _Transcript(text, tuple(warnings), field)
        if self._cache.getsizeof(transcript) <= self._cache.maxsize:
            self._cache[key] = transcript
        return transcript


async def _enter(held: AsyncExitStack, lease: SpeechLease, field: str) -> SpeechModel:
    try:
        return await held.enter_async_context(lease())
    except RequestError as error:
        if error.reason is not Reason.UNSUPPORTED:
            raise
        message = (
            f"{field} is a recording, but no speech model is served to transcribe it. "
            "The operator can add one: vinotap serve MODEL openai/whisper-base"
        )
        raise RequestError(Reason.UNSUPPORTED, message, field) from None


async def _key_of(recording: Recording, caller: Caller) -> object:
    """None for an http(s) URL, whose content may change."""
    if isinstance(source := recording.source, str) and source[:5].lower() != "data:":
        return None
    digest = await on_thread(lambda: hashlib.sha256(source.encode() if isinstance(source, str) else source))
    return digest.digest(), recording.language, caller.tenant
