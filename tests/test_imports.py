"""import-linter checks the layers; this checks single files."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import somscape

ROOT = Path(somscape.__file__).parent


def test_no_files_import_each_other():
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
        for path in ROOT.rglob("*.py")
    }
    graph = {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.ImportFrom)
            for name in [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            if name in paths
        }
        for module, path in paths.items()
    }
    assert any(graph.values())
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)  # Or CycleError.
