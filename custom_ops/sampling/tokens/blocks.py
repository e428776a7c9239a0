"""Penalised logits, and the one pass that reads them all: each block's maximum and sum of exponentials.

A token's weight is its probability over the row's largest. Its mass is that in fixed point. Sums of masses are exact,
so they are the same in any order, and a draw cannot depend on how its row was split.

`penalty` is None, or `counts`, `slots` and `penalties` with their strides, and then the number of slots.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.sampling.speculation.splits import FLOAT32_MAX
from opweld.fake_impls import tokens as fake

BLOCK_SIZE = tl.constexpr(fake.BLOCK_SIZE)
UNIT_MASS = tl.constexpr(2.0**40)

_HALVINGS = tl.constexpr(fake.BLOCK_SIZE.bit_length() - 1)
_COLDEST, _HOTTEST = map(tl.constexpr, fake.TEMPERATURES)


@triton.jit
def load_setting(setting: tl.tuple, row: tl.tensor) -> tl.tensor:
    return tl.load(setting[0] + row * setting[1])


@triton.jit
def load_temperature(temperature: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether the row samples, its temperature, and the `scale` that takes its logits to base 2."""
    given = tl.full((), 1.0, tl.float32) if temperature is None else load_setting(temperature, row)
    used = tl.where(given > 0, tl.minimum(tl.maximum(given, _COLDEST), _HOTTEST), 1.0)
    return given > 0, used, tl.div_rn(tl.full((), LOG2_E, tl.float32), used)


@triton.jit
def find_counts(penalty: tl.tuple, row: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of these tokens' counts, and whether the row has any."""
    slot = tl.load(penalty[3] + row * penalty[4]).to(tl.int64)
    return penalty[0] + slot * penalty[1] + ids.to(tl.int64) * penalty[2], (slot >= 0) & (slot < penalty[8])


@triton.jit
def load_logits(logits: tl.tuple, penalty: tl.tuple, row: tl.tensor, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """With their penalties, and -inf outside the mask."""
    x = tl.load(address_2d(logits, row, ids), mask, -INFINITY).to(tl.float32)
    if penalty is not None:
        factors, step = penalty[5] + row * penalty[6], tl.cast(penalty[7], tl.int64)
        repetition, frequency, presence = tl.load(factors), tl.load(factors + step), tl.load(factors + 2 * step)
        addresses, has_slot = find_counts(penalty, row, ids)
        counts = tl.load(addresses, mask & has_slot, 0)
        repeated = x * tl.where(x < 0, repetition, tl.div_rn(tl.full((), 1.0, tl.float32), repetition))
        generated = tl.where(counts > 1, frequency * (counts >> 1).to(tl.float32) + presence, 0.0)
        x = tl.where(counts != 0, repeated - generated, x)
    return x


@triton.jit
def ids_of(blocks: tl.tensor) -> tl.tensor:
    return blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]


@triton.jit
def weight_of(x: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp2((x - row_max) * scale)


@triton.jit
def mass_of(weights: tl.tensor) -> tl.tensor:
    return (weights * UNIT_MASS).to(tl.int64)


@triton.jit
def _sum_in_pairs(x: tl.tensor) -> tl.tensor:
    """The order of `tl.sum` follows the layout, and so the alignment, which may change with the batch."""
    for _ in tl.static_range(_HALVINGS - 1):
        x = tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2)
    return tl.sum(x, 1)


@triton.jit
def block_stats(
    stats: tl.tensor,
    logits: tl.tuple,
    penalty: tl.tuple,
    temperature: tl.tuple,
    vocab_size: tl.tensor,
    TILE_BLOCKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`stats` is [batch, 2, blocks]. A sum is NaN just if its block has a NaN, since the shift is kept finite."""
    num_blocks = tl.cdiv(vocab_size, BLOCK_SIZE)
    num_tiles = tl.cdiv(num_blocks, TILE_BLOCKS)
    row = (tl.program_id(0) // num_tiles).to(tl.int64)
    blocks = tl.program_id(0) % num_tiles * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)
    ids = ids_of(blocks)
    gdc_wait_and_launch(USE_GDC)
    scale = load_temperature(temperature, row)[2]
    x = load_logits(logits, penalty, row, ids, ids < vocab_size)
    block_max = tl.max(x, 1)
    shift = tl.minimum(tl.maximum(block_max, -FLOAT32_MAX), FLOAT32_MAX)
    stats += row * 2 * num_blocks + blocks
    tl.store(stats, block_max, blocks < num_blocks)
    tl.store(stats + num_blocks, _sum_in_pairs(weight_of(x, shift[:, None], scale)), blocks < num_blocks)


@triton.jit
def load_stats(
    stats: tl.tensor, row: tl.tensor, vocab_size: tl.tensor, scale: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row's maximum, and each block's maximum, mass and whether it has a NaN. Such a row's maximum is +inf."""
    num_blocks, blocks = tl.cdiv(vocab_size, BLOCK_SIZE), tl.arange(0, BLOCK_N)
    stats += row * 2 * num_blocks + blocks
    block_max = tl.load(stats, blocks < num_blocks, -INFINITY)
    block_sum = tl.load(stats + num_blocks, blocks < num_blocks, 0.0)
    has_nan = block_sum != block_sum
    row_max = tl.max(tl.where(has_nan, INFINITY, block_max), 0)
    return row_max, block_max, mass_of(block_sum * weight_of(block_max, row_max, scale)), has_nan
