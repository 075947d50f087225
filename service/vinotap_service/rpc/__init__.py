"""The gRPC API. Protobuf types go no further than this package."""
