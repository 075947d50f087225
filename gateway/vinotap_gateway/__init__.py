"""Translates HTTP into gRPC. It holds no model logic and no state."""
