"""How rows are shared among programs. No result depends on any of this."""

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div

TILE_BLOCKS = 32
"""The blocks of tokens that a program reads at once."""
STREAM_WARPS = 4
"""For the kernels that pass over whole rows, at the speed of memory."""
WARPS = 8
"""For the others, which have few programs and much to do for each token."""
LANES = 2048
"""The listed tokens that stay in registers during a search. Any more are read again at each step."""
ROUNDS = 2
"""Each narrows a bracket 17 times. Two leave about a hundredth of a nearly flat row in it."""
FEW_BLOCKS = 128
"""A bound that only this many blocks reach is not worth narrowing."""
BLOCK_SEEN = 1024

_PROGRAMS_PER_SM = 4


def num_splits(batch: int, num_blocks: int, gpu: DeviceInfo) -> int:
    """Programs for each row's live blocks. Most rows have few, so a large batch gets no more than fill the GPU."""
    return min(ceil_div(num_blocks, TILE_BLOCKS), ceil_div(_PROGRAMS_PER_SM * gpu.num_sms, batch))
