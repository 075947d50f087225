"""What can be asked of a model. Each task states the capabilities that it needs, and knows nothing of gRPC."""
