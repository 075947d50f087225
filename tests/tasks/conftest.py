"""The fixtures of tests/conftest.py, with a service in this process in place of each server."""

import logging

import pytest

from tests.support.api import GrpcApi, HttpApi
from tests.support.in_process import LocalService
from tests.support.models import CRAMPED_FLAGS, TEXT_MODEL, VISION_FLAGS


@pytest.fixture(autouse=True)
def _logs_no_traceback(caplog):
    yield
    records = (one for one in caplog.get_records("call") if one.exc_info and one.levelno >= logging.WARNING)
    # gRPC wakes every event loop of the process with one byte, and the loops that come too late log this error.
    assert not [one for one in records if one.exc_info[0] is not BlockingIOError]


@pytest.fixture(scope="session")
def text_service():
    with LocalService(TEXT_MODEL) as service:
        yield service


@pytest.fixture(scope="session")
def vision_service():
    with LocalService(*VISION_FLAGS) as service:
        yield service


@pytest.fixture(scope="session")
def cramped_service():
    with LocalService(TEXT_MODEL, *CRAMPED_FLAGS) as service:
        yield service


@pytest.fixture(params=[GrpcApi, HttpApi], ids=["direct", "http"])
def api_class(request):
    return request.param


@pytest.fixture
def text(api_class, text_service):
    yield api_class(text_service)
    text_service.assert_serving()


@pytest.fixture
def vision(api_class, vision_service):
    yield api_class(vision_service)
    vision_service.assert_serving()


@pytest.fixture
def cramped(api_class, cramped_service):
    yield api_class(cramped_service)
    cramped_service.assert_serving()
