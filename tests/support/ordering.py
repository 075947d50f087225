"""A pytest plugin: each file runs in one worker, and the costly tests run last, for as long as there is time."""

import time

import pytest

_COSTLY_FOLDERS = ("models", "e2e", "benchmarks")
_SECONDS_FOR_A_SLOW_TEST = 120  # more than for another


def pytest_addoption(parser):
    parser.addoption("--until", type=float, metavar="UNIX_TIME", help="begin no test after this")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (is_slow(item), item.path.parent.name in _COSTLY_FOLDERS))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}{'.slow' * is_slow(item)}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    until = item.config.getoption("--until")
    if until and time.time() + _SECONDS_FOR_A_SLOW_TEST * is_slow(item) > until:
        pytest.skip(f"NOT RUN, for lack of time{' (marked slow)' * is_slow(item)}. `make test` has no limit.")


def is_slow(item):
    return item.get_closest_marker("slow") is not None
