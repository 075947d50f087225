"""Keys and certificates, from the settings."""

import logging
import ssl
from pathlib import Path

import grpc

from vinotap_service.cli.settings import Settings
from vinotap_service.errors import StartupError, gist
from vinotap_service.keys import Keys
from vinotap_service.processes import ports

log = logging.getLogger(__name__)


def read_keys(settings: Settings, port: int) -> Keys:
    keys = Keys(settings.api_key, settings.api_key_file)
    if not (keys.required or ports.is_loopback(settings.host)):
        log.warning("Anyone who can reach port %d on %s can use the model; set --api-key", port, settings.host)
    return keys


def server_tls(settings: Settings) -> grpc.ServerCredentials | None:
    pair = _key_pair(settings.tls_cert, settings.tls_key, "--tls")
    authority = _authority(settings.tls_client_ca, "--tls-client-ca")
    if authority and not pair:
        raise StartupError("--tls-client-ca needs --tls-cert and --tls-key.")
    return pair and grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))


def client_tls(settings: Settings) -> grpc.ChannelCredentials | None:
    pair = _key_pair(settings.target_cert, settings.target_key, "--target")
    authority = _authority(settings.target_ca, "--target-ca")
    return grpc.ssl_channel_credentials(authority, *(pair or ())) if pair or authority else None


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
