"""Takes a request from admission to its final event, in types that know nothing of gRPC."""
