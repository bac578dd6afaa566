"""The pytest plugin. Installing dtpg makes the fixture `task_hub` available."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from dtpg.testing.hub import TaskHub


_HUB = pytest.StashKey["TaskHub"]()


@pytest.fixture(scope="session")
def dtpg_server_url() -> Iterator[str]:
    """The server of `DTPG_TEST_DATABASE_URL`, else a throwaway one. Override it to use another."""
    from dtpg.local import LocalServer
    from dtpg.settings import load_settings

    if given := os.environ.get("DTPG_TEST_DATABASE_URL"):
        yield load_settings(given).conninfo
    else:
        with LocalServer(settings={"fsync": "off"}) as server:
            yield server.url


@pytest.fixture(scope="session")
def dtpg_schema() -> str:
    """The schema of `task_hub`: that of `DTPG_SCHEMA`, as for the code under test."""
    from dtpg.settings import load_schema

    return load_schema()


@pytest.fixture(scope="session")
def _dtpg_template_url(dtpg_server_url: str, dtpg_schema: str) -> Iterator[str]:
    from dtpg.store.migrate import migrate
    from dtpg.store.sandbox import scratch_database

    with scratch_database(dtpg_server_url) as url:
        migrate(url, schema=dtpg_schema)
        yield url


@pytest.fixture
def task_hub(
    request: pytest.FixtureRequest, dtpg_server_url: str, dtpg_schema: str, _dtpg_template_url: str
) -> Iterator["TaskHub"]:
    """A fresh hub in a database of its own. It never reads `DATABASE_URL`."""
    from dtpg.store.sandbox import scratch_database
    from dtpg.testing.hub import TaskHub

    with ExitStack() as cleanup:
        url = cleanup.enter_context(scratch_database(dtpg_server_url, _dtpg_template_url))
        hub = request.node.stash[_HUB] = cleanup.enter_context(TaskHub(url, schema=dtpg_schema))
        yield hub
        del request.node.stash[_HUB]


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Replay after a test has passed, and before the fixtures undo what they patched."""
    if (hub := item.stash.get(_HUB, None)) is not None:
        hub._check_after_test()
