"""Server reflection, under both of its names. grpcio ships only v1alpha, whose messages are the same as v1's."""

from collections.abc import Sequence

import grpc
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection, reflection_pb2

_V1 = "grpc.reflection.v1.ServerReflection"


def add_reflection(names: Sequence[str], server: grpc.aio.Server) -> None:
    _describe_v1()
    versions = _V1, reflection.SERVICE_NAME
    method = grpc.stream_stream_rpc_method_handler(
        reflection.aio.ReflectionServicer([*names, *versions]).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": method}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods) for name in versions])


def _describe_v1() -> None:
    """Clients ask for the descriptor of every service that is listed, and fail if one has none."""
    pool = descriptor_pool.Default()
    try:
        pool.FindServiceByName(_V1)
    except KeyError:
        v1alpha = text_format.MessageToString(FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb))
        pool.Add(text_format.Parse(v1alpha.replace("v1alpha", "v1"), FileDescriptorProto()))
