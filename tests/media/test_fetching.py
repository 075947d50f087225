"""Nothing here dials anything but the test's own loopback server; other addresses go only to pure functions."""

import asyncio
import base64
import ssl
import time
from contextlib import suppress
from urllib.parse import quote_from_bytes

import pytest
import trustme

from tests.support.servers import Handler, http_server
from vinotap_service.chat.messages import Picture
from vinotap_service.config.schema import Limits
from vinotap_service.errors import RequestError
from vinotap_service.media.addresses import AddressPolicy
from vinotap_service.media.fetching import Fetcher

DATA = bytes(range(256))


class Site(Handler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"].partition(":")[0], self.path))
        port = self.server.server_port
        redirects = {
            "/moved": "/file",
            "/loop": "/loop",
            "/to-name": f"http://inner.test:{port}/file",
            "/to-address": f"http://127.0.0.1:{port}/file",
            "/to-disk": "file:///picture.png",
        }
        if self.path in redirects:
            self.reply(302, Location=redirects[self.path])
        elif self.path in ("/slow", "/endless", "/slow-headers"):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"X-Slow: " if self.path == "/slow-headers" else b"\r\n"))
            with suppress(OSError):
                for _ in range(500):
                    self.wfile.write(b"x" * (65536 if self.path == "/endless" else 1))
                    time.sleep(0 if self.path == "/endless" else 0.02)
        else:
            self.reply(*{"/file": (200, DATA), "/large": (200, bytes(600_000))}.get(self.path, (404,)))


@pytest.fixture
def site():
    with http_server(Site) as server:
        server.url = f"http://photos.test:{server.server_port}"
        yield server


def fetch(*urls, allow=("photos.test",), lookups=None, **limits):
    async def resolve(host):
        (lookups if lookups is not None else []).append(host)
        return ["127.0.0.1"]

    fetcher = Fetcher(AddressPolicy(allow), Limits(**limits), resolve)
    return asyncio.run(fetcher.fetch([Picture(url, field=f"picture {index}") for index, url in enumerate(urls)]))


NOT_PUBLIC = """
127.0.0.1 127.8.8.8 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.192 224.0.0.1 255.255.255.255
:: ::1 fe80::1 fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_addresses_that_are_not_public(address):
    assert not AddressPolicy().allows("photos.test", address)
    assert AddressPolicy(["*"]).allows("photos.test", address)


def test_public_and_listed_addresses():
    for address in ("93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"):
        assert AddressPolicy().allows("photos.test", address)
    policy = AddressPolicy(["Photos.Test", "10.1.0.0/16", "[::1]"])
    assert policy.allows("photos.test.", "10.9.9.9")
    assert policy.allows("other.test", "10.1.2.3")
    assert policy.allows("other.test", "::1")
    assert not policy.allows("other.test", "10.2.0.1")
    assert not policy.allows("sub.photos.test", "10.2.0.1")


def test_a_name_that_resolves_to_a_private_address_is_never_dialled(site):
    with pytest.raises(RequestError, match=r"picture 0 .*--allow-image-host"):
        fetch(f"{site.url}/file", allow=())
    assert site.seen == []


def test_the_address_that_was_checked_is_the_one_dialled(site):
    lookups = []
    assert fetch(f"{site.url}/file", lookups=lookups) == [DATA]
    assert lookups == ["photos.test"]
    assert site.seen == [("photos.test", "/file")]


def test_a_redirect_is_followed(site):
    assert fetch(b"bytes", f"{site.url}/moved") == [b"bytes", DATA]


@pytest.mark.parametrize("path", ["/to-name", "/to-address"])
def test_a_redirect_to_a_refused_address(site, path):
    with pytest.raises(RequestError, match="not at a public address"):
        fetch(site.url + path)
    assert site.seen == [("photos.test", path)]


@pytest.mark.parametrize(
    ("path", "words", "limits"),
    [
        ("/slow", "--image-timeout", {"image_timeout": 0.3}),
        ("/slow-headers", "--image-timeout", {"image_timeout": 0.3}),
        ("/endless", "--max-request-mb", {"max_request_mb": 1}),
        ("/loop", "redirects more than", {}),
        ("/absent", "status 404", {}),
        ("/to-disk", "http", {}),
    ],
)
def test_a_failure_says_which_picture_and_why(site, path, words, limits):
    with pytest.raises(RequestError, match=f"picture 1 .*{words}"):
        fetch(b"bytes", site.url + path, **limits)


def test_the_pictures_of_a_request_share_its_size_limit(site):
    assert len(fetch(f"{site.url}/large", max_request_mb=1)[0]) == 600_000
    with pytest.raises(RequestError, match="--max-request-mb"):
        fetch(f"{site.url}/large", f"{site.url}/large", max_request_mb=1)


def test_https_checks_the_certificate_against_the_name(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("photos.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with http_server(Site, tls) as server:
        assert fetch(f"https://photos.test:{server.server_port}/file") == [DATA]
        with pytest.raises(RequestError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch(f"https://other.test:{server.server_port}/file", allow=["other.test"])


@pytest.mark.parametrize(
    "url", ["", "picture.png", "file:///picture.png", "http://", "http://[:::]/", "http://a:99999/"]
)
def test_other_urls_are_refused(url):
    lookups = []
    with pytest.raises(RequestError, match="picture 0"):
        fetch(url, lookups=lookups)
    assert lookups == []


@pytest.mark.parametrize(
    "uri",
    [
        "data:image/png;base64," + base64.encodebytes(DATA).decode(),
        "DATA:;BASE64," + base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        "data:image/png;base64," + quote_from_bytes(base64.b64encode(DATA), safe=""),
        "data:image/png," + quote_from_bytes(DATA),
    ],
    ids=["wrapped", "url-safe", "quoted", "not base64"],
)
def test_data_uris(uri):
    assert fetch(uri) == [DATA]


@pytest.mark.parametrize("start", ["", "a", "ab"])
def test_a_long_quoted_uri_is_read_in_pieces_that_split_no_escape(start):
    assert fetch(f"data:,{start}{'%00' * 20_000}") == [start.encode() + bytes(20_000)]


@pytest.mark.parametrize("uri", ["data:image/png;base64", "data:image/png;base64,no!t", "data:;base64,é"])
def test_broken_data_uris(uri):
    with pytest.raises(RequestError, match="picture 0 is not a valid data URI"):
        fetch(uri)
