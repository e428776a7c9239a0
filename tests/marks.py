import pytest


def slow_among(values, slow):
    """Parameters of a test, of which those in `slow` are marked so."""
    assert set(slow) <= set(values)
    return [pytest.param(value, marks=[pytest.mark.slow] * (value in slow)) for value in values]
