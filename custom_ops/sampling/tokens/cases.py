"""Test and benchmark cases of drawing tokens."""

from opweld.custom_ops.runtime.case import OpCase

CASES: tuple[OpCase, ...] = ()
