"""import-linter compares siblings, and so misses a circle through a package's `__init__.py`."""

from graphlib import TopologicalSorter

import pytest


def test_no_modules_import_each_other_in_a_circle():
    grimp = pytest.importorskip("grimp", reason="It comes with the linters.")
    graph = grimp.build_graph("dtpg", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # which raises, and names the circle
    assert order.index("dtpg.replay.tasks") < order.index("dtpg.replay.execution")
