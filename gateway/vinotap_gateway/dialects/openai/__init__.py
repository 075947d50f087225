"""The OpenAI API."""

import re

from vinotap_gateway.core.dialect import Dialect, api_key_or_authorization
from vinotap_gateway.core.errors import ApiError, Json
from vinotap_gateway.dialects.openai import routes


def _error_body(error: ApiError) -> Json:
    body = error.body()
    if error.param == "response_format":  # the service's message has gRPC's name for it
        body["error"]["message"] = re.sub(r"\boutput_format\b", error.param, str(error), count=1)
    return body


DIALECT = Dialect([routes.router], paths=("/v1/",), error_body=_error_body, key_of=api_key_or_authorization)
