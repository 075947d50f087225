"""Keys and certificates, from the settings."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

import vinotap
from vinotap_service.config.schema import Security, Settings
from vinotap_service.errors import StartupError, gist
from vinotap_service.keys import Keys
from vinotap_service.processes import ports

log = logging.getLogger(__name__)


def read_keys(settings: Settings, port: int) -> Keys:
    host = settings.network.host
    keys = Keys(settings.security.api_key, settings.security.api_key_file)
    if not (keys.required or ports.is_loopback(host)):
        log.warning("Anyone who can reach port %d on %s can use the model; set --api-key", port, host)
    return keys


def server_tls(security: Security) -> grpc.ServerCredentials | None:
    pair = _key_pair(security.tls_cert, security.tls_key, "--tls")
    authority = _authority(security.tls_client_ca, "--tls-client-ca")
    if authority and not pair:
        raise StartupError("--tls-client-ca needs --tls-cert and --tls-key.")
    return pair and grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))


def client_tls(security: Security) -> grpc.ChannelCredentials | None:
    pair = _key_pair(security.target_cert, security.target_key, "--target")
    authority = _authority(security.target_ca, "--target-ca")
    return grpc.ssl_channel_credentials(authority, *(pair or ())) if pair or authority else None


@contextmanager
def connect(settings: Settings) -> Iterator[vinotap.Client]:
    """A client for a command. A call that fails within the context ends the command with one line."""
    key, tls = Keys(settings.security.api_key).any_key(), client_tls(settings.security)
    with vinotap.Client(settings.network.target, api_key=key, credentials=tls) as client:
        try:
            yield client
        except vinotap.VinotapError as error:
            if error.reason == "INVALID_API_KEY":
                raise StartupError("The service needs a valid key; set --api-key.") from None
            raise StartupError(
                f"No service answers at {client.target}; run `vinotap serve`, or set --target."
            ) from None


def _key_pair(certificate: Path | None, key: Path | None, prefix: str) -> tuple[bytes, bytes] | None:
    """Checked by `ssl`, since gRPC would only fail each handshake."""
    if not (certificate and key):
        if certificate or key:
            raise StartupError(f"{prefix}-cert and {prefix}-key go together; give both.")
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return key.read_bytes(), certificate.read_bytes()
    except OSError as error:
        advice = "give a certificate and its unencrypted key, in PEM"
        raise StartupError(f"Cannot use {prefix}-cert and {prefix}-key: {gist(error)}; {advice}.") from None


def _authority(path: Path | None, flag: str) -> bytes | None:
    try:
        if path:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes() if path else None
    except OSError as error:
        raise StartupError(f"Cannot use {flag}: {gist(error)}; give certificates in PEM.") from None
