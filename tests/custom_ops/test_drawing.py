import importlib
import itertools
import re
from types import SimpleNamespace

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.testing.extremes import KINDS
from tests.custom_ops.drawing import for_samples

pytestmark = pytest.mark.no_device


def test_examples_do_not_depend_on_the_loaded_modules(tmp_path, monkeypatch):
    case = SimpleNamespace(name="numbers", sample=lambda draw: {"drawn": [draw.integer(0, 10**6) for _ in range(50)]})

    def examples():
        seen = []
        for_samples(case, torch.float32, "cpu", 20, lambda arguments, draw: seen.append(arguments))
        return seen

    before = examples()
    (tmp_path / "many_literals.py").write_text(f"NUMBERS = {list(range(500_000, 500_200))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_literals")
    assert examples() == before


def test_every_exemption_names_a_kind_of_values_and_arguments_that_its_op_has():
    for case in CASES.values():
        names = [argument.name for argument in case.op._schema.arguments]
        changed = [*names, *map(" and ".join, itertools.combinations(names, 2))]
        for exemption in case.exemptions:
            assert any(re.match(exemption.values, f"{kind} in {each}") for kind in KINDS for each in changed), case.name
