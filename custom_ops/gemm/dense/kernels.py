"""The tiled GEMM, and its split-K reduction.

Both operands are read as [outer, inner, lines, K]: two batch dimensions, then the M rows of `a` or the N columns of
`b`. TMA sees a TRANSPOSED operand with the last two swapped.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.activations.pointwise import with_activation
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.common.tiles import address_4d, load_float, store_tile
from opweld.custom_ops.gemm.dense.epilogue import add_residual


@triton.jit(do_not_specialize=["batch_size", "inner_size", "split_k", "k_tiles", "rows_per_gate"])
def tiled_gemm(
    out: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    bias: tl.tensor,
    up_bias: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    batch_size: tl.tensor,
    inner_size: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    bound: tl.tensor,
    split_k: tl.tensor,
    k_tiles: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    BOUNDED: tl.constexpr,
    GATE_PART: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    EPILOGUE_SUBTILE: tl.constexpr,
    PERSISTENT: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """`out` is [split_k, batch, M, N]. Each split takes `k_tiles` steps, and reads zeros past K.

    With a GATE_PART, the two inner matrices of `b` are a gate's weight and an up layer's, and a tile has BLOCK_N
    columns of each. A PERSISTENT loop is flattened, so that a tile's last steps already load the next tile's first.
    """
    PARTS: tl.constexpr = 1 if GATE_PART is None else 2
    num_pid_m, num_pid_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    gdc_wait_and_launch(USE_GDC)
    if BOUNDED == "M":
        rows = tl.minimum(tl.load(bound), M).to(tl.int32)
        num_pid_m, split_k = tl.cdiv(tl.maximum(rows, 1), BLOCK_M), tl.where(rows > 0, split_k, 0)
    elif BOUNDED == "K":
        k_tiles = tl.cdiv(tl.maximum(tl.minimum(tl.load(bound), K).to(tl.int32), 1), BLOCK_K)
    tiles = num_pid_m * num_pid_n
    tl.assume(k_tiles > 0)

    for tile_id in tl.range(tl.program_id(0), split_k * batch_size * tiles, tl.num_programs(0), flatten=PERSISTENT):
        split, batch = tile_id // tiles // batch_size, tile_id // tiles % batch_size
        outer, inner = batch // inner_size, batch % inner_size
        pid_m, pid_n = grouped_tile(tile_id % tiles, num_pid_m, num_pid_n, GROUP_M)
        start_m, start_n = pid_m * BLOCK_M, pid_n * BLOCK_N

        acc = tl.zeros((BLOCK_M, PARTS * BLOCK_N), tl.float32)
        for k in range(k_tiles):
            start_k = (split * k_tiles + k) * BLOCK_K
            a_tile = _load(a, outer, inner, start_m, start_k, M, K, 1, BLOCK_M, BLOCK_K, A_TRANSPOSED)
            b_tile = _load(b, outer, inner, start_n, start_k, N, K, PARTS, BLOCK_N, BLOCK_K, B_TRANSPOSED)
            acc = accumulate(a_tile, b_tile.T, PRECISION, acc)

        subtiles = _subtiles(acc, PARTS * EPILOGUE_SUBTILE)
        for SUBTILE in tl.static_range(EPILOGUE_SUBTILE):
            subtile_n = start_n + SUBTILE * (BLOCK_N // EPILOGUE_SUBTILE)
            if PARTS == 2:
                left = _add_bias(subtiles[GATE_PART * EPILOGUE_SUBTILE + SUBTILE], bias, subtile_n, N)
                up = _add_bias(subtiles[(1 - GATE_PART) * EPILOGUE_SUBTILE + SUBTILE], up_bias, subtile_n, N)
                result = gated(left, up, alpha, limit, up_offset, ACTIVATION)
            else:
                result = with_activation(_add_bias(subtiles[SUBTILE], bias, subtile_n, N), ACTIVATION)
            offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
            offs_n = subtile_n + tl.arange(0, BLOCK_N // EPILOGUE_SUBTILE)[None, :]
            result = add_residual(result, residual, gate, rows_per_gate, offs_m, offs_n, M, N)
            _store(out, split, batch, start_m, subtile_n, M, N, result)


@triton.jit
def _load(
    operand: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    line: tl.tensor,
    start_k: tl.tensor,
    num_lines: tl.tensor,
    K: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """[PARTS * BLOCK, BLOCK_K]. Parts are the same lines of successive inner matrices, and are never transposed."""
    if isinstance(operand, tl.tensor_descriptor):
        # TMA takes no stride of 0, so a dimension that is broadcast has size 1.
        outer, inner = tl.minimum(outer, operand.shape[0] - 1), tl.minimum(inner, operand.shape[1] - 1)
        if TRANSPOSED:
            tile = operand.load([outer, inner, start_k, line]).reshape(BLOCK_K, BLOCK).T
        else:
            tile = operand.load([outer, inner, line, start_k]).reshape(PARTS * BLOCK, BLOCK_K)
    else:
        offs, offs_k = tl.arange(0, PARTS * BLOCK)[:, None], start_k + tl.arange(0, BLOCK_K)[None, :]
        lines = line + offs
        if PARTS > 1:
            inner, lines = offs // BLOCK, line + offs % BLOCK
        tile = tl.load(address_4d(operand, outer, inner, lines, offs_k), (lines < num_lines) & (offs_k < K), 0.0)
    return tile


@triton.constexpr_function
def _log2(count: int) -> int:
    return count.bit_length() - 1


@triton.jit
def _subtiles(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The tile's columns in COUNT subtiles, left to right. Each value stays in its register."""
    subtiles: tl.tuple = (tile,)
    for LEVEL in tl.static_range(_log2(COUNT)):
        halves: tl.tuple = ()
        for INDEX in tl.static_range(1 << LEVEL):
            both = subtiles[INDEX].reshape(tile.shape[0], 2, tile.shape[1] // (2 << LEVEL))
            left, right = both.permute(0, 2, 1).split()
            halves += (left, right)
        subtiles = halves
    return subtiles


@triton.jit
def _add_bias(acc: tl.tensor, bias: tl.tensor, start_n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        offs_n = start_n + tl.arange(0, acc.shape[1])
        acc += load_float(bias + offs_n, offs_n < N)[None, :]
    return acc


@triton.jit
def _store(
    out: tl.tuple,
    split: tl.tensor,
    batch: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    tile: tl.tensor,
) -> None:
    if isinstance(out, tl.tensor_descriptor):
        # The copy goes on under the next tile's products. Only the next store waits for it.
        out.store([split, batch, start_m, start_n], tile.to(out.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        store_tile(out, split, batch, start_m, M, N, tile, start_n)


@triton.jit(do_not_specialize=["split_k", "rows_per_gate"])
def split_k_reduce(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    residual: tl.tuple,
    gate: tl.tuple,
    rows_per_gate: tl.tensor,
    split_k: tl.tensor,
    numel: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Adds the splits up in order, so that every call gives the same bits. A product with a K of 0 has none."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < numel
    gdc_wait_and_launch(USE_GDC)
    acc = tl.zeros((BLOCK,), tl.float32)
    if partials is not None:
        for split in tl.range(split_k, loop_unroll_factor=4):
            acc += tl.load(partials + tl.cast(split, tl.int64) * numel + offs, mask, 0.0)
    if bias is not None:
        acc += load_float(bias + offs % N, mask)
    acc = with_activation(acc, ACTIVATION)
    tl.store(out + offs, add_residual(acc, residual, gate, rows_per_gate, offs // N, offs % N, numel // N, N), mask)
