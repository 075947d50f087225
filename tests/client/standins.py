"""Small in-process gRPC servers that follow the service's contract for several models, without any model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from vinotap import metadata
from vinotap.v1 import (
    conversation_pb2,
    conversation_pb2_grpc,
    embedding_pb2,
    embedding_pb2_grpc,
    generation_pb2_grpc,
    model_pb2,
    model_pb2_grpc,
    status_pb2_grpc,
    transcription_pb2_grpc,
)
from vinotap.v1 import generation_pb2 as pb
from vinotap.v1 import status_pb2 as st
from vinotap.v1 import transcription_pb2 as speech

READY, ABSENT, FAILED = st.MODEL_STATE_READY, st.MODEL_STATE_ABSENT, st.MODEL_STATE_FAILED


def hosted(name, state=READY, aliases=(), detail="", **card):
    """A model that is absent has never been loaded, so only its id is known."""
    card = {} if state == ABSENT else {"context_length": 512, "family": "llama", "device": "CPU", **card}
    return st.HostedModel(model=st.Model(id=name, **card), state=state, aliases=aliases, detail=detail)


def refuse(context, code, reason, message):
    (detail := Any()).Pack(error_details_pb2.ErrorInfo(reason=reason, domain="vinotap"))
    status = status_pb2.Status(code=code.value[0], message=message, details=[detail])
    context.abort_with_status(rpc_status.to_status(status))


class StandIn(
    generation_pb2_grpc.GenerationServiceServicer,
    status_pb2_grpc.StatusServiceServicer,
    model_pb2_grpc.ModelServiceServicer,
    conversation_pb2_grpc.ConversationServiceServicer,
    embedding_pb2_grpc.EmbeddingServiceServicer,
    transcription_pb2_grpc.TranscriptionServiceServicer,
):
    """Every reply's text is the id of the model that gave it. `older` behaves as the release with one model."""

    def __init__(self, *models, older=False, key=None, port=0):
        self.models = [hosted(one) if isinstance(one, str) else one for one in models]
        self.older, self.key, self.denies = older, key, False
        self.calls = []  # (method, request, metadata)
        self.thawed = threading.Event()
        self.thawed.set()
        self._server = server = grpc.server(ThreadPoolExecutor(32), options=[("grpc.max_receive_message_length", -1)])
        generation_pb2_grpc.add_GenerationServiceServicer_to_server(self, server)
        status_pb2_grpc.add_StatusServiceServicer_to_server(self, server)
        conversation_pb2_grpc.add_ConversationServiceServicer_to_server(self, server)
        if not older:
            model_pb2_grpc.add_ModelServiceServicer_to_server(self, server)
            embedding_pb2_grpc.add_EmbeddingServiceServicer_to_server(self, server)
            transcription_pb2_grpc.add_TranscriptionServiceServicer_to_server(self, server)
        self.port = server.add_insecure_port(f"127.0.0.1:{port}")
        self.target = f"127.0.0.1:{self.port}"
        server.start()

    def stop(self):
        self.thawed.set()
        self._server.stop(0).wait()

    def seen(self, *methods):
        return [(request, given) for method, request, given in self.calls if method in methods]

    def _enter(self, method, request, context):
        self.calls.append((method, request, given := dict(context.invocation_metadata())))
        self.thawed.wait()
        if self.key and given.get("authorization") != f"Bearer {self.key}":
            refuse(context, grpc.StatusCode.UNAUTHENTICATED, "INVALID_API_KEY", "The API key is missing or wrong.")
        if self.denies and method in ("LoadModel", "UnloadModel"):
            refuse(context, grpc.StatusCode.PERMISSION_DENIED, "PERMISSION_DENIED", "This needs an operator's key.")
        return given

    def _find(self, method, request, context, loads=True):
        given = self._enter(method, request, context)
        known = {name: one for one in self.models for name in (one.model.id, *one.aliases)}
        name = request.model
        while name and name not in known:
            name = name.rpartition(":")[0]
        is_strict = not self.older and (len(self.models) > 1 or metadata.EXACT_MODEL in given)
        if not name and request.model and is_strict:
            refuse(context, grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND", f"The names are: {', '.join(known)}.")
        found = known.get(name, self.models[0])
        if loads and found.state == FAILED:
            refuse(context, grpc.StatusCode.UNAVAILABLE, "MODEL_FAILED", f"{found.model.id} has failed.")
        if loads and found.state == ABSENT:
            found.CopyFrom(hosted(found.model.id, aliases=found.aliases))
        return found

    def Generate(self, request, context):
        name = self._find("Generate", request, context).model.id
        yield pb.GenerateResponse(accepted=pb.Accepted(id="1", model=name, choices=1))
        yield pb.GenerateResponse(text=name)
        yield pb.GenerateResponse(finish_reason=pb.FINISH_REASON_STOP)
        number = sum(one.conversation_id == request.conversation_id != "" for one, _ in self.seen("Generate"))
        turn = pb.StoredTurn(conversation_id=request.conversation_id, number=number)
        yield pb.GenerateResponse(done=pb.Summary(turn=turn))

    def GenerateUnary(self, request, context):
        name = self._find("Generate", request.request, context).model.id
        return pb.GenerateUnaryResponse(model=name, choices=[pb.Choice(text=name, finish_reason=pb.FINISH_REASON_STOP)])

    def Autocomplete(self, requests, context):
        for request in requests:
            name = self._find("Autocomplete", request, context).model.id
            yield pb.AutocompleteResponse(id=request.id, suggestion=name)

    def Tokenize(self, request, context):
        return pb.TokenizeResponse(token_ids=self._find("Tokenize", request, context).model.id.encode())

    def Detokenize(self, request, context):
        return pb.DetokenizeResponse(text=self._find("Detokenize", request, context).model.id)

    def Embed(self, request, context):
        return embedding_pb2.EmbedResponse(model=self._find("Embed", request, context).model.id)

    def Rerank(self, request, context):
        return embedding_pb2.RerankResponse(model=self._find("Rerank", request, context).model.id)

    def Transcribe(self, request, context):
        """The recording is text, with "|" between its segments. A segment "!" breaks the stream off."""
        name = self._find("Transcribe", request, context).model.id
        yield speech.TranscribeResponse(started={"model": name, "language": "en", "language_name": "english"})
        for index, text in enumerate(texts := request.audio.decode().split("|")):
            if text == "!":
                return
            times = {"start_seconds": 1830.25 * index, "end_seconds": 1830.25 * (index + 1)}
            yield speech.TranscribeResponse(segment={"index": index, "text": text, **times})
        yield speech.TranscribeResponse(done={"duration_seconds": 1830.25 * len(texts), "completion_tokens": 7})

    def GetStatus(self, request, context):
        self._enter("GetStatus", request, context)
        failed = ", ".join(one.model.id for one in self.models if one.state == FAILED)
        models = [] if self.older else self.models
        return st.GetStatusResponse(
            state=st.STATE_READY,
            detail=failed and f"Failed: {failed}",
            model=self.models[0].model,
            models=models,
            pid=7,
        )

    def ListModels(self, request, context):
        self._enter("ListModels", request, context)
        reply = st.ListModelsResponse()
        for one in self.models:
            for suffix in ("", ":entropy") if one.model.context_length else ("",):
                reply.models.append(one.model)
                reply.models[-1].id += suffix
        return reply

    def GetTelemetry(self, request, context):
        name = self._find("GetTelemetry", request, context, loads=False).model.id
        return st.GetTelemetryResponse(picture_ms_per_token=len(name))

    def GetStats(self, request, context):
        return st.GetStatsResponse()

    def GetMetrics(self, request, context):
        name = "vinotap_generated_tokens"
        samples = [st.MetricSample(name=f"{name}_total", labels={"model": m.model.id}, value=5) for m in self.models]
        return st.GetMetricsResponse(families=[st.MetricFamily(name=name, type="counter", samples=samples)])

    def LoadModel(self, request, context):
        return model_pb2.LoadModelResponse(model=self._find("LoadModel", request, context))

    def UnloadModel(self, request, context):
        (found := self._find("UnloadModel", request, context, loads=False)).state = ABSENT
        return model_pb2.UnloadModelResponse(model=found)

    def ListConversations(self, request, context):
        return conversation_pb2.ListConversationsResponse()

    def GetConversation(self, request, context):
        refuse(context, grpc.StatusCode.NOT_FOUND, "NOT_FOUND", "There is no such conversation.")


class StandIns(list):
    """Starts stand-ins, and stops them all at the end."""

    def __call__(self, *models, **options):
        self.append(StandIn(*models, **options))
        return self[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for one in self:
            one.stop()
