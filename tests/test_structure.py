"""Imports run one way, and private APIs stay in their own files."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import those before it.
LAYERS = ["fake_impls", "custom_ops", "graph_passes"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_under(folder):
    found = [(path.relative_to(ROOT), name) for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)]
    assert found
    return found


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    ours = [(path, name) for path, name in imports_under(layer) if name.split(".")[0] == "opweld"]
    assert [(path, name) for path, name in ours if [*name.split("."), None][1] not in allowed] == []


@pytest.mark.parametrize("folder", [*LAYERS, "opweld", "benchmarks"])
def test_private_modules_of_torch_and_triton_are_imported_only_by_the_internals(folder):
    private = [
        (path, name)
        for path, name in imports_under(folder)
        if name.split(".")[0] in ("torch", "triton") and "._" in name and not path.stem.endswith("_internals")
    ]
    assert private == []
