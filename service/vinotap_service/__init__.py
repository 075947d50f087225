"""The vinotap service: models, the engine that runs them, and the gRPC API in front."""
