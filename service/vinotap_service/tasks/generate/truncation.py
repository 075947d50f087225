"""Chooses the messages to drop from a chat that is longer than the context."""

from collections.abc import Awaitable, Callable

from vinotap_service.chat.messages import Message


async def truncated(messages: list[Message], fits: Callable[[list[Message]], Awaitable[bool]]) -> list[Message]:
    """Drops as few of the oldest messages as makes the chat fit, or all that may go.

    Whole turns go first, and then the earlier steps of the last turn, each a call with its results. System messages,
    the last question and the last step stay.
    """
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    last = questions[-1] if questions else -1
    cuts = [0, *questions, *(index for index in range(last + 2, len(messages)) if messages[index].role == "assistant")]

    def after(cut: int) -> list[Message]:
        return [one for index, one in enumerate(messages) if index >= cut or index == last or one.role == "system"]

    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits(after(cuts[middle])) else (middle + 1, high)
    return after(cuts[low])
