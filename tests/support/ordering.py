"""A pytest plugin: groups the tests for the workers, and runs the longest groups first so that they end together."""

from collections import Counter

import pytest

# Rough seconds for one test, by its folder. Only the order that they give matters.
_SECONDS = {"benchmarks": 60, "e2e": 8, "page": 8, "models": 8, "tasks": 2}
_SLOW_SECONDS, _OTHER_SECONDS = 30, 0.1

# Each loads a real model, which takes 20 seconds or more. `make check` has time for only the first.
_SERVICES = ("text_service", "vision_service", "cramped_service")
_MODEL_FILES_THAT_LOAD_NONE = ("test_catalog", "test_tiling")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook, and -m the marks
def pytest_collection_modifyitems(items):
    seconds = Counter()
    for item in items:
        is_slow = item.get_closest_marker("slow") is not None
        seconds[_group(item)] += _SECONDS.get(item.path.parent.name, _OTHER_SECONDS) + _SLOW_SECONDS * is_slow
        item.add_marker(pytest.mark.xdist_group(_group(item)))
        if _loads_a_costly_model(item):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: (-seconds[_group(item)], _group(item)))


def _group(item):
    """The tests of one in-process service or of one file, so that only one worker sets up their fixtures."""
    service = next((name for name in _SERVICES if name in item.fixturenames), None)
    return service or f"{item.path.parent.name}.{item.path.stem}"


def _loads_a_costly_model(item):
    if item.path.parent.name == "models":
        return item.path.stem not in _MODEL_FILES_THAT_LOAD_NONE
    return _group(item) in _SERVICES[1:]
