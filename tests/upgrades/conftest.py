"""Release 0.1, taken from the git history, and a hub that has its schema."""

import shutil

import pytest

from dtpg.store.migrate import migrate
from tests.support import ROOT, unavailable
from tests.support.fleet import Fleet
from tests.support.programs import run

RELEASE = "b672d70"


@pytest.fixture
def former(tmp_path):
    """The environment in which a process imports 0.1."""
    archive = tmp_path / "former.zip"
    if run("git", "-C", ROOT, "archive", "--output", archive, RELEASE, "dtpg").returncode:
        if run("git", "-C", ROOT, "rev-parse", "--is-shallow-repository").stdout.strip() == "true":
            pytest.skip("a shallow clone lacks the history of 0.1")
        unavailable(f"this checkout lacks commit {RELEASE}, the release of 0.1")
    shutil.unpack_archive(archive, tmp_path / "former")
    return {"PYTHONPATH": str(tmp_path / "former")}


@pytest.fixture
def first_fleet(empty_url, tmp_path):
    migrate(empty_url, until="0001")
    made = Fleet(empty_url, tmp_path)
    yield made
    made.close()
