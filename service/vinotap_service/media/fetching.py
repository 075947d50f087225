"""Gets the bytes behind the URL of a picture, a document or a recording."""

import asyncio
import binascii
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import cached_property
from urllib.parse import unquote_to_bytes

import httpx

from vinotap_service.chat.messages import Attachment, Document, Picture, Recording
from vinotap_service.config.schema import Limits
from vinotap_service.errors import Reason, RequestError, gist
from vinotap_service.media.addresses import AddressPolicy
from vinotap_service.resources import MIB

Resolver = Callable[[str], Awaitable[list[str]]]

_MAX_REDIRECTS = 5
_PIECE = 16_384  # characters of a data URI
_CONNECT_SECONDS = 5  # for each address, so that one dead address leaves time for the next
_HEADERS = {"Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity", "User-Agent": "vinotap"}
_INVALID = {Picture: Reason.INVALID_IMAGE, Document: Reason.INVALID_DOCUMENT, Recording: Reason.INVALID_AUDIO}
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class _FetchError(Exception):
    pass


async def resolve_with_system(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class Fetcher:
    """Works on an event loop of its own, where a transfer can be cancelled and never delays a stream."""

    def __init__(self, policy: AddressPolicy, limits: Limits, resolve: Resolver = resolve_with_system) -> None:
        self._policy = policy
        self._limits = limits
        self._resolve = resolve
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="fetcher", daemon=True).start()

    async def fetch(self, parts: Sequence[Attachment]) -> list[bytes]:
        """Each part's file. All that is downloaded for one request shares the request's size limit."""
        files = [part.source for part in parts if isinstance(part.source, bytes)]
        if len(files) == len(parts):
            return files
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._fetch_all(parts), self._loop))

    async def _fetch_all(self, parts: Sequence[Attachment]) -> list[bytes]:
        room = self._limits.max_request_mb * MIB

        def spend(size: int) -> None:
            nonlocal room
            room -= size
            if room < 0:
                raise _FetchError(f"the files are larger than {self._limits.max_request_mb} MiB (--max-request-mb)")

        tasks = [asyncio.create_task(self._fetch(part, spend)) for part in parts]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _fetch(self, part: Attachment, spend: Callable[[int], None]) -> bytes:
        if isinstance(part.source, bytes):
            return part.source
        if part.source[:5].lower() == "data:":
            return await _read_data_uri(part.source, part.field, _INVALID[type(part)])
        try:
            async with asyncio.timeout(self._limits.image_timeout):
                return await self._download(httpx.URL(part.source.strip()), spend)
        except TimeoutError:
            why = f"it took longer than {self._limits.image_timeout:g} s (--image-timeout)"
        except (_FetchError, httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            why = gist(error)
        raise RequestError(Reason.IMAGE_FETCH_FAILED, f"{part.field} could not be fetched: {why}.", part.field)

    async def _download(self, url: httpx.URL, spend: Callable[[int], None]) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            # A client for each hop: a pooled connection would be reused for another name at the same address.
            # No proxy from the environment, since a proxy would dial what was not checked.
            async with (
                httpx.AsyncClient(verify=self._tls, trust_env=False) as client,
                aclosing(await self._open(client, url)) as response,
            ):
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise _FetchError(f"{url.host} answered with status {response.status_code}")
                pieces = []
                async for piece in response.aiter_raw():
                    spend(len(piece))
                    pieces.append(piece)
                return b"".join(pieces)
        raise _FetchError(f"it redirects more than {_MAX_REDIRECTS} times")

    async def _open(self, client: httpx.AsyncClient, url: httpx.URL) -> httpx.Response:
        """Dials the very address that was checked, so a name cannot resolve to another one in between."""
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
            raise _FetchError("its URL must be a data URI or a valid http(s) URL")
        host = url.raw_host.decode("ascii")
        failure: Exception = _FetchError(
            f"{host} is not at a public address; the operator can allow it with --allow-image-host"
        )
        for address in await self._resolve(host):
            if self._policy.allows(host, address):
                request = client.build_request(
                    "GET",
                    url.copy_with(host=address),
                    headers={**_HEADERS, "Host": url.netloc.decode("ascii")},
                    timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                    extensions={"sni_hostname": host},
                )
                try:
                    return await client.send(request, stream=True)
                except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                    failure = error
        raise failure

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()


async def _read_data_uri(uri: str, field: str, reason: Reason) -> bytes:
    header, comma, payload = uri.partition(",")
    try:
        if not comma:
            raise ValueError("it has no comma")
        if not header.strip().lower().endswith("base64"):
            return await _unquoted(payload)
        with suppress(ValueError):  # the usual form needs none of the copies below
            return binascii.a2b_base64(payload, strict_mode=True)
        # Encoders differ in line breaks, padding and alphabet.
        data = (await _unquoted(payload)).translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except ValueError as error:
        raise RequestError(reason, f"{field} is not a valid data URI: {gist(error)}.", field) from None


async def _unquoted(text: str) -> bytes:
    """In pieces, since each escape takes a turn of a Python loop, and a hundred bytes."""
    pieces, start = [], 0
    while start < len(text):
        end = start + _PIECE
        end = escape if (escape := text.rfind("%", end - 2, end)) >= 0 else end
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
        await asyncio.sleep(0)
    return b"".join(pieces)
