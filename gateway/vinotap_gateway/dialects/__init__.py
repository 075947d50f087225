"""The HTTP APIs. Each is a folder that exports a DIALECT, and none imports another."""

from vinotap_gateway.dialects import anthropic, cohere, native, ollama, openai, responses

DIALECTS = (openai.DIALECT, responses.DIALECT, anthropic.DIALECT, ollama.DIALECT, cohere.DIALECT, native.DIALECT)
