"""The dashboard on a real port, and a visitor without a browser."""

import html
import re
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from dtpg.dashboard import create_app
from tests.support.programs import eventually

PAGES = ("/", "/instances", "/workers", "/entities", "/schedules", "/limits", "/dead-letters")
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates would take most of a test


@contextmanager
def served(app):
    """Give the address at which the app runs."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield address
        finally:
            server.should_exit = True
            thread.join()


class Visitor(httpx.Client):
    def __init__(self, address):
        super().__init__(base_url=address, follow_redirects=True, trust_env=False, verify=_NO_TLS)

    def page(self, path, /, **query):
        response = self.get(path, params=query or None)
        assert response.status_code == 200, response.text
        return response.text

    def sees(self, text, path, /, **query):
        """Wait until the page has the text, and return the page."""
        return eventually(lambda: text in (page := self.page(path, **query)) and page)

    def submit(self, path, action, query=None, /, **fields):
        return self.post(path, params=query, data={"action": action, **fields})


@pytest.fixture
def visit(url):
    """Serves an app, and gives a visitor of it."""
    with ExitStack() as cleanup:
        yield lambda app: cleanup.enter_context(Visitor(cleanup.enter_context(served(app))))


@pytest.fixture
def visitor(hub, visit):
    return visit(create_app(hub.url))


@pytest.fixture
def mounted(url):
    """Makes an app that has a dashboard under a prefix, and so never runs its lifespan."""
    with ExitStack() as cleanup:

        def make(prefix, **options):
            dashboard = create_app(url, **options)
            cleanup.callback(dashboard.state.close)
            return Starlette(routes=[Mount(prefix, dashboard)])

        yield make


def words(page, section=None):
    """The text of a page, or of the section with that id."""
    if section:
        page = re.search(rf'id="{section}">(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def ids_in(page):
    return re.findall(r'<td><a class="mono" [^>]*>([^<]*)</a>', page)


def next_link(page):
    found = re.search(r'rel="next" href="\.([^"]*)"', page)
    return found and html.unescape(found[1])
