"""Private APIs stay in their own files, where features declare them."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from opweld.custom_ops.runtime.features import FEATURES
from tests.test_releases import DECLARING

pytestmark = pytest.mark.no_device

ROOT = Path(__file__).parents[1]
FOLDERS = ["fake_impls", "custom_ops", "graph_passes", "opweld", "benchmarks"]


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


@pytest.mark.parametrize("folder", FOLDERS)
def test_private_modules_of_torch_and_triton_are_imported_only_by_the_internals(folder):
    private = [
        (path, name)
        for path, name in imports_under(folder)
        if name.split(".")[0] in ("torch", "triton") and "._" in name and not path.stem.endswith("_internals")
    ]
    assert private == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_nothing_is_mocked_for_the_whole_process(folder):
    assert [(path, name) for path, name in imports_under(folder) if name.startswith("unittest")] == []


UNSTABLE = re.compile(r"(torch|triton)\b.*\.(_(?!_)|experimental|ragged_tma|runtime\.(cache|interpreter|jit))")


def nodes_that_run(node):
    is_for_mypy = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    if not is_for_mypy:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def names_used_in(path):
    """In full, such as `triton.experimental.gluon.language.load` for `gl.load`."""
    nodes, imported = list(nodes_that_run(ast.parse(path.read_text("utf-8")))), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            imported[alias.asname or alias.name] = name
            yield name
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, _, rest = text.partition(".")
            yield f"{imported.get(first, '?')}.{rest}"


def test_a_feature_declares_each_private_or_experimental_name():
    for module in DECLARING:
        importlib.import_module(module)
    needs = [need for feature in FEATURES.values() for need in feature.needs if isinstance(need, str)]
    declared = [f"{name.replace(':', '.')}." for need in needs for name in need.split(" or ")]
    paths = [path for folder in FOLDERS[:-1] for path in (ROOT / folder).rglob("*.py")]
    paths = [path for path in paths if path.parent.name != "testing"]  # A check must not have a lesser way.
    used = {(path.name, f"{name}.") for path in paths for name in names_used_in(path) if UNSTABLE.match(name)}
    assert len(used) > 100
    stray = [
        each for each in used if not any(name.startswith(each[1]) or each[1].startswith(name) for name in declared)
    ]
    assert sorted(stray) == []
