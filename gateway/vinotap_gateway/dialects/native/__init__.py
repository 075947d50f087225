"""vinotap's own API: conversations, autocomplete, and the routes for operators and for agents' probes."""

from vinotap_gateway.core.dialect import Dialect
from vinotap_gateway.core.errors import ApiError
from vinotap_gateway.dialects.native import autocomplete, chat, operations, probes

_ROUTERS = [chat.router, autocomplete.router, probes.router, operations.router]
DIALECT = Dialect(_ROUTERS, paths=("",), error_body=ApiError.body, key_of=autocomplete.header_or_subprotocol)
