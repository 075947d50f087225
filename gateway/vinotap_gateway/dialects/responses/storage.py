"""Writes responses to the service's store, and reads back what a request refers to."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Annotated

from pydantic import Field, TypeAdapter
from pydantic_core import from_json, to_json

from vinotap import AsyncClient, VinotapError
from vinotap.limits import MIB
from vinotap.v1.response_pb2 import StoredResponse
from vinotap_gateway.core.accounts import ACCOUNT, offload_if_large
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.dialects.responses import ids
from vinotap_gateway.dialects.responses.events import ResponseBuilder
from vinotap_gateway.dialects.responses.items import Item

_ITEMS = TypeAdapter[list[Item]](Annotated[list[Item], Field(fail_fast=True)])


async def save(client: AsyncClient, builder: ResponseBuilder, items: Sequence[Item], required: bool) -> None:
    """Most callers never asked for their response to be stored, so only one who did gets an error in its place."""
    if not (response := builder.response)["store"]:
        return

    def pack() -> StoredResponse:
        return StoredResponse(
            id=response["id"],
            previous_response_id=response["previous_response_id"],
            input=to_json([item.to_json() for item in items]),
            output=to_json(response["output"]),
            details=to_json({name: value for name, value in response.items() if name != "output"}),
        )

    try:
        await client.store_response(await offload_if_large(pack))
    except VinotapError as error:
        if required:
            raise
        warnings = [*response["vinotap"].get("warnings", ()), f"This response was not stored. {error}"]
        builder.update(store=False, vinotap=response["vinotap"] | {"warnings": warnings})


def unpack(stored: StoredResponse) -> Json:
    return {**from_json(stored.details), "output": from_json(stored.output)}


async def input_items(client: AsyncClient, response_id: str) -> list[Item]:
    """All that the response was given, that of the responses before it included."""
    chain = await client.response_chain(response_id)
    chain[-1].output = b"[]"
    return await _items_of(chain)


async def history(client: AsyncClient, response_id: str | None) -> list[Item]:
    """All that led to the response, and its output."""
    try:
        return await _items_of(await client.response_chain(response_id)) if response_id else []
    except VinotapError as error:
        if error.reason != "NOT_FOUND":
            raise
        raise ApiError(400, "previous_response_not_found", str(error), "previous_response_id") from None


async def resolved(client: AsyncClient, items: Sequence[Item], limit_mb: int) -> list[Item]:
    """The items, with the one that each reference stands for in its place."""
    wanted = Counter(item.id for item in items if item.type == "item_reference")
    found, size = dict[str, Item](), 0

    def keep(response_id: str, stored: list[Item]) -> int:
        """Returns the bytes that the references to these items stand for."""
        kept = {item.id: item for item in stored if item.id in wanted and ids.response_of(item.id) == response_id}
        found.update(kept)
        return sum(wanted[item.id] * len(to_json(item.to_json())) for item in kept.values())

    for response_id in filter(None, dict.fromkeys(map(ids.response_of, wanted))):
        try:
            stored = await client.response(response_id)
        except VinotapError as error:
            if error.reason != "NOT_FOUND":
                raise
            break
        size += await offload_if_large(partial(keep, response_id, await _items_of([stored])))
        if size > limit_mb * MIB:
            message = f"The items that the input refers to are larger than {limit_mb} MiB (--max-request-mb)."
            raise ApiError(413, "request_too_large", message, "input")
    for item_id in wanted:
        if item_id not in found:
            message = f"No item {item_id[:80]!r} is stored. Its response is gone, or was made with store set to false."
            raise ApiError(404, "not_found", message, "input")
    ACCOUNT.get().hold_parsed(size)
    return await offload_if_large(
        lambda: [found[item.id].model_copy() if item.type == "item_reference" else item for item in items]
    )


def give_ids(items: Sequence[Item], earlier: Sequence[Item], response_id: str) -> None:
    """An item keeps its id unless that is taken, since pages of items are asked for by id."""
    taken = {"", *(item.id for item in earlier)}
    for index, item in enumerate(items):
        if item.id in taken:
            item.id = ids.for_item(item.type, response_id, f"i{index}")
        taken.add(item.id)


async def _items_of(chain: Sequence[StoredResponse]) -> list[Item]:
    texts = [text for one in chain for text in (one.input, one.output)]
    ACCOUNT.get().hold_parsed(sum(map(len, texts)))
    return await offload_if_large(lambda: [item for text in texts for item in _ITEMS.validate_json(text)])
