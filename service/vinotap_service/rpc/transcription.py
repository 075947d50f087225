"""TranscriptionService."""

from contextlib import aclosing
from dataclasses import asdict

from vinotap.v1 import transcription_pb2 as pb
from vinotap.v1 import transcription_pb2_grpc
from vinotap_service.errors import making_progress
from vinotap_service.host.service import ModelRequest, Service
from vinotap_service.models.tasks import Task
from vinotap_service.rpc.calls import handling
from vinotap_service.rpc.errors import Context
from vinotap_service.tasks.transcribe.events import Event, Segment, TranscriptionDone, TranscriptionStarted
from vinotap_service.tasks.transcribe.model import SpeechModel
from vinotap_service.tasks.transcribe.task import Request, transcribe


class TranscriptionServicer(transcription_pb2_grpc.TranscriptionServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Transcribe(self, message: pb.TranscribeRequest, context: Context) -> None:  # type: ignore[override]
        async with handling("Transcribe", context, self._service) as caller:
            request = Request(message.audio, message.language, message.prompt, message.translate, message.temperature)
            request.check()
            keep_alive = message.keep_alive_seconds if message.HasField("keep_alive_seconds") else None
            wanted = ModelRequest(message.model, keep_alive)
            async with (
                self._service.lease_task(Task.TRANSCRIBE, SpeechModel, wanted, caller) as model,
                aclosing(transcribe(request, model, caller)) as events,
            ):
                async for event in events:
                    if isinstance(event, TranscriptionDone):
                        caller.facts.update(
                            audio_seconds=round(event.duration_seconds, 1),
                            completion_tokens=event.completion_tokens,
                            ttft_ms=round(event.timing.ttft_ms, 1),
                        )
                    # A caller who stops reading must not keep its place.
                    async with making_progress(self._service.limits.progress_timeout):
                        await context.write(_write_event(event))


def _write_event(event: Event) -> pb.TranscribeResponse:
    match event:
        case TranscriptionStarted():
            return pb.TranscribeResponse(started=pb.TranscriptionStarted(**asdict(event)))
        case Segment():
            return pb.TranscribeResponse(segment=pb.Segment(**asdict(event)))
        case TranscriptionDone():
            return pb.TranscribeResponse(done=pb.TranscriptionDone(**asdict(event)))
