"""The Python client of vinotap.

with vinotap.Client("localhost:50051") as client:
    question = vinotap.user(vinotap.image("photo.jpg"), "What is this?")
    for event in client.generate([question], max_tokens=64):
        print(event.text, end="")
"""

from vinotap._version import __version__
from vinotap.async_client import AsyncClient
from vinotap.client import Client
from vinotap.errors import VinotapError
from vinotap.messages import assistant, audio, document, image, system, tool, tool_result, user

__all__ = [
    "AsyncClient",
    "Client",
    "VinotapError",
    "__version__",
    "assistant",
    "audio",
    "document",
    "image",
    "system",
    "tool",
    "tool_result",
    "user",
]
