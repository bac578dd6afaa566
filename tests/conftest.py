import os

import pytest

pytest_plugins = [
    "tests.support.programs",
    "tests.support.postgres",
    "tests.support.hub",
    "tests.support.direct",
    "tests.support.fleet",
    "tests.support.proxy",
]


def pytest_addoption(parser):
    parser.addoption(
        "--lock",
        metavar="FILE",
        help="the versions with which the packaging tests install dtpg (default: the usual locks)",
    )


@pytest.fixture(scope="session", autouse=True)
def _no_configured_database(pytestconfig):
    """Keep the developer's own settings away from the tests and from the processes they start."""
    # A server given by URL may rely on libpq's variables, such as PGPASSWORD.
    prefixes = ("DTPG_",) if "://" in pytestconfig.option.postgres else ("DTPG_", "PG")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper() == "DATABASE_URL" or name.upper().startswith(prefixes):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def _no_dotenv(tmp_path, monkeypatch):
    """Run each test in an empty folder, out of reach of the checkout's .env."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def dtpg_server_url(server_url):
    """For every test, since the plugin makes its template once, on the first server."""
    return server_url
