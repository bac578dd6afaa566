"""Testing workflows on real PostgreSQL, with a clock that can be moved."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dtpg.testing.activities import ActivityTestContext as ActivityTestContext
    from dtpg.testing.activities import activity_context as activity_context
    from dtpg.testing.hub import TaskHub as TaskHub
else:
    _MODULES = {
        "ActivityTestContext": "activities",
        "TaskHub": "hub",
        "activity_context": "activities",
    }

    # pytest imports this package in every project that has dtpg installed, so it must be light.
    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'dtpg.testing' has no attribute {name!r}")
        return getattr(importlib.import_module(f"dtpg.testing.{_MODULES[name]}"), name)
