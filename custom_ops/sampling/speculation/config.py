"""How a vocabulary is split among programs."""

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# About one for each multiprocessor, and few enough for one program to combine those of all rows.
MOST_SLICES = 128
LEAST_WIDTH = 256


def slice_width(vocabulary: int) -> int:
    return power_of_two_above(ceil_div(vocabulary, MOST_SLICES), least=LEAST_WIDTH)
