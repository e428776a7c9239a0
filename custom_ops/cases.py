"""The table of cases: one entry for each op that users call. Backward ops are reached through their gradients."""

from importlib import import_module

from opweld.custom_ops import FAMILIES
from opweld.custom_ops.runtime.case import OpCase

CASES: dict[str, OpCase] = {case.name: case for family in FAMILIES for case in import_module(f"{family}.cases").CASES}
