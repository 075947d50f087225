"""Writes responses to the service's store, and reads back what a request refers to."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from vinotap import AsyncClient, VinotapError
from vinotap.limits import MIB
from vinotap.v1.response_pb2 import StoredResponse
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.dialects.responses import ids
from vinotap_gateway.dialects.responses.events import ResponseBuilder
from vinotap_gateway.dialects.responses.items import Item

_ITEMS = TypeAdapter(list[Item])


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
        await client.store_response(await asyncio.to_thread(pack))
    except VinotapError as error:
        if required:
            raise
        warnings = [*response["vinotap"].get("warnings", ()), f"This response was not stored. {error}"]
        builder.update(store=False, vinotap=response["vinotap"] | {"warnings": warnings})


async def load(client: AsyncClient, response_id: str) -> Json:
    stored = await client.response(response_id)
    return await asyncio.to_thread(lambda: {**from_json(stored.details), "output": from_json(stored.output)})


async def input_items(client: AsyncClient, response_id: str) -> list[Item]:
    """All that the response was given, that of the responses before it included."""
    chain = await client.response_chain(response_id)
    chain[-1].output = b"[]"
    return await asyncio.to_thread(_items_of, chain)


async def history(client: AsyncClient, response_id: str | None) -> list[Item]:
    """All that led to the response, and its output."""
    try:
        return await asyncio.to_thread(_items_of, await client.response_chain(response_id)) if response_id else []
    except VinotapError as error:
        if error.reason != "NOT_FOUND":
            raise
        raise ApiError(400, "previous_response_not_found", str(error), "previous_response_id") from None


async def resolved(client: AsyncClient, items: Sequence[Item], limit_mb: int) -> list[Item]:
    """The items, with the one that each reference stands for in its place."""
    wanted = Counter(item.id for item in items if item.type == "item_reference")
    found, size = dict[str, Item](), 0
    for response_id in filter(None, dict.fromkeys(map(ids.response_of, wanted))):
        try:
            stored = await client.response(response_id)
        except VinotapError as error:
            if error.reason != "NOT_FOUND":
                raise
            break
        for item in await asyncio.to_thread(_items_of, [stored]):
            if ids.response_of(item.id) == response_id and item.id in wanted:
                found[item.id], size = item, size + wanted[item.id] * len(to_json(item.to_json()))
        if size > limit_mb * MIB:
            message = f"The items that the input refers to are larger than {limit_mb} MiB (--max-request-mb)."
            raise ApiError(413, "request_too_large", message, "input")
    for item_id in wanted:
        if item_id not in found:
            message = f"No item {item_id[:80]!r} is stored. Its response is gone, or was made with store set to false."
            raise ApiError(404, "not_found", message, "input")
    return [found[item.id].model_copy() if item.type == "item_reference" else item for item in items]


def give_ids(items: Sequence[Item], earlier: Sequence[Item], response_id: str) -> None:
    """An item keeps its id unless that is taken, since pages of items are asked for by id."""
    taken = {"", *(item.id for item in earlier)}
    for index, item in enumerate(items):
        if item.id in taken:
            item.id = ids.for_item(item.type, response_id, f"i{index}")
        taken.add(item.id)


def _items_of(chain: Sequence[StoredResponse]) -> list[Item]:
    return [item for one in chain for data in (one.input, one.output) for item in _ITEMS.validate_json(data)]
