"""All the checks of one drawn call."""

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.testing.accuracy import assert_meets_contract
from opweld.testing.capture import assert_repeats, assert_replays, can_capture
from opweld.testing.drawing import TensorDraw
from opweld.testing.extremes import assert_withstands, extremes_of


def assert_sound(case: OpCase, draw: TensorDraw, call: Arguments) -> None:
    """`call` is what `case.sample` made of `draw`."""
    if can_capture(draw.device):  # First, so that the graph is captured cold.
        assert_replays(case, call)
    assert_meets_contract(case, call)
    assert_repeats(case, call)
    for extreme in extremes_of(case, draw, call):
        try:
            assert_withstands(case, extreme)
        except Exception as error:
            error.add_note(f"with {extreme}")
            raise
