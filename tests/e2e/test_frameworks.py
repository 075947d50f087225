"""Agent frameworks at their defaults, against SmolLM2-1.7B."""

import pytest

from tests.support.frameworks import FRAMEWORKS
from tests.support.models import LARGE_MODEL
from tests.support.servers import Server
from tests.support.tool_tasks import TASKS, Rivers

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])]


@pytest.fixture(scope="module")
def server():
    # Greedy, so that a result is no matter of luck. The benchmark `frameworks` samples.
    with Server(LARGE_MODEL, "--temperature", 0) as server:
        yield server.ready()


@pytest.fixture(params=FRAMEWORKS)
def framework(request, server):
    yield FRAMEWORKS[request.param](server.url, LARGE_MODEL)
    server.assert_serving()


def test_it_answers_from_a_tools_result(framework, stream):
    task = TASKS[0]
    assert task.answer in framework.solve(task.question, task.tools, stream)


def test_it_gets_a_typed_object_whose_list_has_items(framework, stream):
    assert len(framework.extract(Rivers.QUESTION, Rivers, stream).rivers) == 3
