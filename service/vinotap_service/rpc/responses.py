"""ResponseService."""

from vinotap.v1 import response_pb2 as pb
from vinotap.v1 import response_pb2_grpc
from vinotap_service.conversations.store import Key, Response
from vinotap_service.errors import Reason, RequestError, invalid, over_limit
from vinotap_service.host.service import Service
from vinotap_service.resources import MIB
from vinotap_service.rpc.calls import handling
from vinotap_service.rpc.errors import Context

_LONGEST_ID = 256


class ResponseServicer(response_pb2_grpc.ResponseServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def StoreResponse(self, request: pb.StoreResponseRequest, context: Context) -> pb.StoreResponseResponse:
        async with handling("StoreResponse", context, self._service) as caller:
            response = Response(*(getattr(request.response, name) for name in Response._fields))
            for name, shortest in ("id", 1), ("previous_response_id", 0):
                if not shortest <= len(getattr(response, name)) <= _LONGEST_ID:
                    raise invalid(f"response.{name}", f"must have from {shortest} to {_LONGEST_ID} characters")
            await self._service.store.put_response(caller.tenant, response)
            return pb.StoreResponseResponse()

    async def GetResponse(self, request: pb.GetResponseRequest, context: Context) -> pb.GetResponseResponse:
        async with handling("GetResponse", context, self._service) as caller:
            if not (response := await self._service.store.read_response(Key(caller.tenant, request.response_id))):
                raise _not_found(request.response_id)
            return pb.GetResponseResponse(response=pb.StoredResponse(**response._asdict()))

    async def GetResponseChain(
        self, request: pb.GetResponseChainRequest, context: Context
    ) -> pb.GetResponseChainResponse:
        async with handling("GetResponseChain", context, self._service) as caller:
            if not (chain := await self._service.store.read_chain(Key(caller.tenant, request.response_id))):
                raise _not_found(request.response_id)
            if lost := chain[0].previous_response_id:
                message = f"The history of {request.response_id!r} is incomplete: {lost!r} is no longer stored."
                raise RequestError(Reason.NOT_FOUND, message, "response_id")
            if (size := sum(one.size for one in chain) / MIB) > (limit := self._service.limits.max_request_mb):
                raise over_limit("response_id", f"a history of {size:.1f} MiB", limit, "--max-request-mb")
            return pb.GetResponseChainResponse(responses=[pb.StoredResponse(**one._asdict()) for one in chain])

    async def DeleteResponse(self, request: pb.DeleteResponseRequest, context: Context) -> pb.DeleteResponseResponse:
        async with handling("DeleteResponse", context, self._service) as caller:
            deleted = await self._service.store.delete_response(Key(caller.tenant, request.response_id))
            return pb.DeleteResponseResponse(deleted=deleted)


def _not_found(response_id: str) -> RequestError:
    message = (
        f"No response {response_id[:_LONGEST_ID]!r} is stored. It may have been deleted, have expired "
        "(--conversation-ttl) or have been evicted from a full store (--store-mb)."
    )
    return RequestError(Reason.NOT_FOUND, message, "response_id")
