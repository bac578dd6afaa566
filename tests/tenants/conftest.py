from tests.cli.conftest import cli
from tests.dashboard.conftest import visit, visitor

__all__ = ["cli", "visit", "visitor"]
