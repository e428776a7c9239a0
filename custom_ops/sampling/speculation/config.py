"""How a vocabulary is split among programs."""

from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

# About one for each SM, and few enough for one program to combine those of all rows.
MAX_SPLITS = 128
MIN_BLOCK_V = 256


def block_v(vocab_size: int) -> int:
    return power_of_two_above(ceil_div(vocab_size, MAX_SPLITS), least=MIN_BLOCK_V)
