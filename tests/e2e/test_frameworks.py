"""Agent frameworks at their defaults, against SmolLM2-1.7B."""

import re
import subprocess
import sys

import pytest

from tests.support.frameworks import FRAMEWORKS
from tests.support.models import LARGE_MODEL
from tests.support.needs import ROOT
from tests.support.servers import Server
from tests.support.tool_tasks import TASKS, Rivers

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    # Greedy, so that a result is no matter of luck. The benchmark `frameworks` samples.
    with Server(LARGE_MODEL, "--temperature", 0) as server:
        yield server.ready()


@pytest.fixture(params=FRAMEWORKS)
def framework(request, server):
    yield FRAMEWORKS[request.param](server.url, LARGE_MODEL)
    server.assert_serving()


@both_ways
def test_it_answers_from_a_tools_result(framework, stream):
    task = TASKS[0]
    assert task.answer in framework.solve(task.question, task.tools, stream)


@both_ways
def test_it_gets_a_typed_object_whose_list_has_items(framework, stream):
    assert len(framework.extract(Rivers.QUESTION, Rivers, stream).rivers) == 3


def test_the_manuals_examples_run(server):
    manual = (ROOT / "docs/clients.md").read_text().replace("http://localhost:8000", server.url)
    shared, *examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    program = "print('====')\n".join([shared, *examples])
    _, *answers = subprocess.check_output([sys.executable, "-c", program], text=True).split("====")
    assert ["17" in answer for answer in answers] == [True] * 4
