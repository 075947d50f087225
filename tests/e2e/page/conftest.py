import pytest

from tests.support.browser import chromium, watched_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def server(text_server):
    """The text model, with no conversations."""
    text_server.wait_until_idle()
    while listed := text_server.client.conversations().conversations:
        for one in listed:
            text_server.client.delete_conversation(one.id)
    return text_server
