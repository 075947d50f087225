"""The HTTP APIs. Each is a folder that exports a DIALECT, and none imports another."""

from vinotap_gateway.dialects import native, ollama, openai

DIALECTS = (openai.DIALECT, ollama.DIALECT, native.DIALECT)
