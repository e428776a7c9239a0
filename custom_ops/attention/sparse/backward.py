"""The gradients of attention over gathered keys, for a chunk of tokens. Tiles are of one token's heads and slots.

One kernel cannot hold both the queries' gradient and a block of the keys' at 512 channels. So each product has a
kernel, and the scores pass between them in scratch memory. No two tokens need share their keys, so each slot gets a
gradient of its own. Each row of the cache then sums those of its uses in a fixed order, where atomics would not.

`slots` is contiguous and a whole number of blocks wide, with -1 for padding.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY, LOG2_E
from opweld.custom_ops.common.online_softmax import add_sink, shifted_exp, update_max
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float


@triton.jit
def score_products(
    qk: tl.tensor,
    dp: tl.tensor,
    q: tl.tuple,
    grad_out: tl.tuple,
    kv: tl.tuple,
    slots: tl.tensor,
    width: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The queries' and the output's gradient's products with the keys, which are read once for both."""
    token, m_block, n_block = _tile(tl.cdiv(NUM_HEADS, BLOCK_M), width // BLOCK_N)
    heads, offs_n = m_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], n_block * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.load(slots + token * width + offs_n)[:, None]
    if tl.max(rows) < 0:
        return
    qk_acc, dp_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, SIZE, BLOCK_K):
        offs_d = first + tl.arange(0, BLOCK_K)[None, :]
        keys = tl.load(address_2d(kv, rows, offs_d), (rows >= 0) & (offs_d < SIZE), 0.0).T
        qk_acc = accumulate(_load_heads(q, token, heads, offs_d, NUM_HEADS, SIZE), keys, PRECISION, qk_acc)
        dp_acc = accumulate(_load_heads(grad_out, token, heads, offs_d, NUM_HEADS, VALUE_SIZE), keys, PRECISION, dp_acc)
    places = (token * NUM_HEADS + heads) * width + offs_n[None, :]
    tl.store(qk + places, qk_acc, heads < NUM_HEADS)
    tl.store(dp + places, dp_acc, heads < NUM_HEADS)


@triton.jit
def score_gradients(
    p: tl.tensor,
    ds: tl.tensor,
    grad_sinks: tl.tensor,
    qk: tl.tensor,
    dp: tl.tensor,
    slots: tl.tensor,
    sinks: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One head's softmax and its gradient. `delta` comes from the probabilities, so forward need keep nothing."""
    row = tl.program_id(0).to(tl.int64)
    own = (qk + row * width, dp + row * width, slots + row // NUM_HEADS * width)
    row_max, row_sum, delta = tl.full((), -INFINITY, tl.float32), 0.0, 0.0
    for first in range(0, width, BLOCK_N):
        scores, grads = _load_scores(own, first + tl.arange(0, BLOCK_N), width, scale)
        terms, alpha, row_max = update_max(scores, row_max, LOG2_E, None)
        row_sum, delta = row_sum * alpha + tl.sum(terms), delta * alpha + tl.sum(terms * grads)
    if sinks is not None:
        sink = tl.load(sinks + row % NUM_HEADS).to(tl.float32)
        sink_alpha, row_max, row_sum = add_sink(row_max, row_sum, sink, LOG2_E)
        delta *= sink_alpha
    factor = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    delta *= factor
    if sinks is not None:
        tl.store(grad_sinks + row, -shifted_exp(sink, row_max, LOG2_E) * factor * delta)
    for first in range(0, width, BLOCK_N):
        offs_n = first + tl.arange(0, BLOCK_N)
        scores, grads = _load_scores(own, offs_n, width, scale)
        probs = shifted_exp(scores, row_max, LOG2_E) * factor
        tl.store(p + row * width + offs_n, probs, offs_n < width)
        tl.store(ds + row * width + offs_n, probs * (grads - delta), offs_n < width)


@triton.jit
def query_gradients(
    dq: tl.tensor,
    ds: tl.tensor,
    kv: tl.tuple,
    slots: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    token, m_block, d_block = _tile(tl.cdiv(NUM_HEADS, BLOCK_M), tl.cdiv(SIZE, BLOCK_D))
    heads = m_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_d, own = d_block * BLOCK_D + tl.arange(0, BLOCK_D)[None, :], token * NUM_HEADS + heads
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, width, BLOCK_K):
        offs_n = first + tl.arange(0, BLOCK_K)
        rows = tl.load(slots + token * width + offs_n)[:, None]
        keys = tl.load(address_2d(kv, rows, offs_d), (rows >= 0) & (offs_d < SIZE), 0.0)
        acc = accumulate(tl.load(ds + own * width + offs_n[None, :], heads < NUM_HEADS, 0.0), keys, PRECISION, acc)
    tl.store(dq + own * SIZE + offs_d, acc * scale, (heads < NUM_HEADS) & (offs_d < SIZE))


@triton.jit
def slot_gradients(
    grad_slots: tl.tensor,
    p: tl.tensor,
    ds: tl.tensor,
    q: tl.tuple,
    grad_out: tl.tuple,
    slots: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Of each slot as a key and as a value, summed over the heads. Those of padding are never read."""
    token, n_block, d_block = _tile(width // BLOCK_N, tl.cdiv(SIZE, BLOCK_D))
    offs_n, offs_d = n_block * BLOCK_N + tl.arange(0, BLOCK_N), d_block * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    if tl.max(tl.load(slots + token * width + offs_n)) < 0:
        return
    acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    acc = scale * _sum_heads(acc, ds, q, token, offs_n, offs_d, width, NUM_HEADS, SIZE, BLOCK_K, PRECISION)
    acc = _sum_heads(acc, p, grad_out, token, offs_n, offs_d, width, NUM_HEADS, VALUE_SIZE, BLOCK_K, PRECISION)
    tl.store(grad_slots + (token * width + offs_n[:, None]) * SIZE + offs_d, acc, offs_d < SIZE)


@triton.jit
def sum_uses(
    dkv: tl.tensor,
    grad_slots: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Adds to a row of `dkv` the gradients of the slots that name it, which are a segment of `order`."""
    D_BLOCKS: tl.constexpr = (SIZE + BLOCK_D - 1) // BLOCK_D
    row = (tl.program_id(0) // D_BLOCKS).to(tl.int64)
    offs_d = tl.program_id(0) % D_BLOCKS * BLOCK_D + tl.arange(0, BLOCK_D)
    begin, end = tl.load(starts + row), tl.load(starts + row + 1)
    if begin == end:
        return
    acc = tl.load(dkv + row * SIZE + offs_d, offs_d < SIZE, 0.0)
    for first in range(begin, end, BLOCK_K):
        places = first + tl.arange(0, BLOCK_K)[:, None]
        uses = tl.load(order + places, places < end, 0)
        acc += tl.sum(load_float(grad_slots + uses * SIZE + offs_d, (places < end) & (offs_d < SIZE)), 0)
    tl.store(dkv + row * SIZE + offs_d, acc, offs_d < SIZE)


@triton.jit
def _tile(outer_blocks: tl.tensor, inner_blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and the two blocks. A token's tiles run together, and share its operands through L2."""
    tile = tl.program_id(0) // inner_blocks
    return (tile // outer_blocks).to(tl.int64), tile % outer_blocks, tl.program_id(0) % inner_blocks


@triton.jit
def _load_heads(
    x: tl.tuple, token: tl.tensor, heads: tl.tensor, offs_d: tl.tensor, NUM_HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(address_3d(x, token, heads, offs_d), (heads < NUM_HEADS) & (offs_d < SIZE), 0.0)


@triton.jit
def _load_scores(own: tl.tuple, offs_n: tl.tensor, width: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scores and the gradients of their probabilities. Those of padding may not have been written."""
    qk, dp, slots = own
    present = tl.load(slots + offs_n, offs_n < width, -1) >= 0
    scores = tl.where(present, tl.load(qk + offs_n, offs_n < width) * scale, -INFINITY)
    return scores, tl.where(present, tl.load(dp + offs_n, offs_n < width), 0.0)


@triton.jit
def _sum_heads(
    acc: tl.tensor,
    weights: tl.tensor,
    x: tl.tuple,
    token: tl.tensor,
    offs_n: tl.tensor,
    offs_d: tl.tensor,
    width: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`acc + weights.T @ x`, for one token."""
    for first in range(0, NUM_HEADS, BLOCK_K):
        heads = first + tl.arange(0, BLOCK_K)[:, None]
        left = tl.load(weights + (token * NUM_HEADS + heads) * width + offs_n[None, :], heads < NUM_HEADS, 0.0)
        acc = accumulate(left.T, _load_heads(x, token, heads, offs_d, NUM_HEADS, SIZE), PRECISION, acc)
    return acc
