import pytest

from tests.gateway.running import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig
