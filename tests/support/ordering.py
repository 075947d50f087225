"""A pytest plugin: each file runs in one worker, and the tests marked slow run last, for as long as there is time."""

import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow-until", type=float, metavar="UNIX_TIME", help="begin no slow test after this")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(items):
    items.sort(key=is_slow)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}{'.slow' * is_slow(item)}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if is_slow(item) and (until := item.config.getoption("--slow-until")) and time.time() > until:
        pytest.skip("No time is left for slow tests. Run them with: make test ARGS='-m slow'")


def is_slow(item):
    return item.get_closest_marker("slow") is not None
