"""RMS norm and layer norm. CENTER subtracts the mean, which is all that tells the two apart.

Nothing is saved for backward but the input: it has the row in registers anyway, so the statistics cost no traffic.
With an ACTIVATION, the result is multiplied by that function of a gate. A `scale` and a `shift` modulate it, and an
`x_gate` multiplies x before the residual is added.
"""

import triton
import triton.language as tl

from opweld.custom_ops.common.activations.pointwise import value_and_slope
from opweld.custom_ops.common.lookback import await_row, publish
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.quantization import store_quantized
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float

# Of a row too wide for one tile: its mean, its rstd, and backward's c1 = mean(wdy * x_hat) and c2 = mean(wdy).
NUM_STATS = tl.constexpr(4)


@triton.jit
def _load_input(
    x: tl.tuple, x_gate: tl.tuple, residual: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The tile to normalise. A sum is rounded to its own dtype, as the unfused add would leave it."""
    values = tl.load(address_2d(x, offs_m, offs_n), mask, 0.0)
    if residual is not None:
        addend = tl.load(address_2d(residual, offs_m, offs_n), mask, 0.0)
        update = values.to(tl.float32)
        if x_gate is not None:
            update *= _load_grouped(x_gate, offs_m, offs_n, mask)
        total = update + addend.to(tl.float32)
        values = total.to(values.dtype) if values.dtype == addend.dtype else total
    return values


@triton.jit
def _load_grouped(rows: tl.tuple, offs_m: tl.tensor, offs_n: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`rows` is a strided [groups, rows of a group, width] tensor, and then the number of rows in a group."""
    return load_float(address_3d(rows, offs_m // rows[4], offs_m % rows[4], offs_n), mask)


@triton.jit
def _load_weight(weight: tl.tensor, weight_offset: tl.tensor, offs_n: tl.tensor, N: tl.tensor) -> tl.tensor:
    return 1.0 if weight is None else load_float(weight + offs_n, offs_n < N) + weight_offset


@triton.jit
def _standardize(
    values: tl.tensor,
    stats: tl.tensor,
    offs_m: tl.tensor,
    M: tl.tensor,
    mask: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised tile and each row's rstd, both 0 past the last row."""
    if stats is not None:
        values = values.to(tl.float32) - load_float(stats + offs_m * NUM_STATS, offs_m < M)
        rstd = load_float(stats + offs_m * NUM_STATS + 1, offs_m < M)
    else:
        values = _centered(values, mask, N)[0] if CENTER else values.to(tl.float32)
        rstd = tl.rsqrt(_mean(tl.sum(values * values, 1, keep_dims=True), N) + eps)
        rstd = tl.where(offs_m < M, rstd, 0.0)
    return values * rstd, rstd


@triton.jit
def _centered(values: tl.tensor, mask: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows less their means, in float32, and those means."""
    centered, means = values.to(tl.float32), 0.0
    # A sum of equal float32 values rounds. What that leaves of a constant row is small, and sums exactly.
    for _ in tl.static_range(2 if values.dtype == tl.float32 else 1):
        shifts = _mean(tl.sum(centered, -1, keep_dims=True), N)
        centered, means = tl.where(mask, centered - shifts, 0.0), means + shifts
    return centered, means


@triton.jit
def _mean(total: tl.tensor, N: tl.tensor) -> tl.tensor:
    # Rounded exactly: the mean of a constant row must cancel it, or 1 / sqrt(eps) magnifies what is left.
    return tl.div_rn(total, tl.cast(N, tl.float32))


@triton.jit(do_not_specialize=["M", "lag"])
def norm_forward(
    out: tl.tensor,
    out_scales: tl.tensor,
    static_scale: tl.tensor,
    residual_out: tl.tensor,
    x: tl.tuple,
    x_gate: tl.tuple,
    residual: tl.tuple,
    gate: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tuple,
    shift: tl.tuple,
    stats: tl.tensor,
    words: tl.tensor,
    lag: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    scale_offset: tl.tensor,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROUND_BEFORE_WEIGHT: tl.constexpr,
    OUT_DTYPE: tl.constexpr,
    Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A wide row has a program for each chunk, and either the `words` of a look-back or `stats`."""
    gdc_wait_and_launch(USE_GDC)
    pid, num_pid_n = tl.program_id(0), 1 if stats is None and words is None else tl.cdiv(N, BLOCK_N)
    if words is not None:
        if pid < tl.num_programs(0) - lag:
            deviations, mean = _load_chunk(x, x_gate, residual, N, CENTER, BLOCK_N)
            publish(words, mean, tl.sum(deviations * deviations))
        pid -= lag
        if pid < 0:
            return
    offs_m = (pid // num_pid_n).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = pid % num_pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (offs_m < M) & (offs_n < N)

    values = _load_input(x, x_gate, residual, offs_m, offs_n, mask)
    if ACTIVATION is not None:
        gates = _load_grouped(gate, offs_m, offs_n, mask)
    w = _load_weight(weight, weight_offset, offs_n, N)
    if residual is not None:
        tl.store(residual_out + offs_m * N + offs_n, values, mask)
    if words is None:
        x_hat, _ = _standardize(values, stats, offs_m, M, mask, N, eps, CENTER)
    else:
        row_mean, rstd = _awaited_stats(words, pid // num_pid_n, N, eps, CENTER, BLOCK_N, BLOCK_CHUNKS)
        x_hat = (values.to(tl.float32) - row_mean) * rstd
    if ROUND_BEFORE_WEIGHT:
        x_hat = x_hat.to(values.dtype).to(tl.float32)
    y = x_hat * w
    if bias is not None:
        y += load_float(bias + offs_n, offs_n < N)
    if scale is not None:
        y *= _load_grouped(scale, offs_m, offs_n, mask) + scale_offset
    if shift is not None:
        y += _load_grouped(shift, offs_m, offs_n, mask)
    if ACTIVATION is not None:
        y *= value_and_slope(gates, ACTIVATION)[0]
    if Q is None:
        tl.store(out + offs_m * N + offs_n, y, mask)
    else:
        given = None if static_scale is None else tl.load(static_scale)
        store_quantized(out, out_scales, given, y.to(OUT_DTYPE), offs_m, offs_n, offs_m < M, N, 0, Q)


@triton.jit(do_not_specialize=["M"])
def norm_backward(
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    grad: tl.tuple,
    grad_sum: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    weight: tl.tensor,
    stats: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Each program strides over the rows, and accumulates the parameters' gradients in registers."""
    num_pid_n = 1 if stats is None else tl.cdiv(N, BLOCK_N)
    pid_m, num_pid_m = (tl.program_id(0) // num_pid_n).to(tl.int64), tl.num_programs(0) // num_pid_n
    offs_n = tl.program_id(0) % num_pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    w = _load_weight(weight, weight_offset, offs_n, N)
    dw_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    db_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

    for start_m in tl.range(pid_m * BLOCK_M, M, num_pid_m * BLOCK_M, num_stages=NUM_STAGES):
        offs_m = start_m + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
        mask = (offs_m < M) & (offs_n < N)
        values = tl.load(address_2d(x, offs_m, offs_n), mask, 0.0)
        dy = load_float(address_2d(grad, offs_m, offs_n), mask)
        dx = 0.0 if grad_sum is None else load_float(address_2d(grad_sum, offs_m, offs_n), mask)
        x_hat, rstd = _standardize(values, stats, offs_m, M, mask, N, eps, CENTER)
        if ACTIVATION is not None:
            activated, slope = value_and_slope(_load_grouped(gate, offs_m, offs_n, mask), ACTIVATION)
            tl.store(grad_gate + offs_m * N + offs_n, dy * x_hat * w * slope, mask)
            dy *= activated
        dw_acc += dy * x_hat
        db_acc += dy

        wdy = dy * w
        if stats is not None:
            c1 = load_float(stats + offs_m * NUM_STATS + 2, offs_m < M)
            wdy -= load_float(stats + offs_m * NUM_STATS + 3, offs_m < M)
        else:
            c1 = _mean(tl.sum(wdy * x_hat, 1, keep_dims=True), N)
            if CENTER:
                wdy -= _mean(tl.sum(wdy, 1, keep_dims=True), N)
        tl.store(grad_x + offs_m * N + offs_n, dx + (wdy - x_hat * c1) * rstd, mask)

    if weight_partials is not None:
        tl.store(weight_partials + pid_m * N + offs_n, tl.sum(dw_acc, 0, keep_dims=True), offs_n < N)
    if bias_partials is not None:
        tl.store(bias_partials + pid_m * N + offs_n, tl.sum(db_acc, 0, keep_dims=True), offs_n < N)


@triton.jit
def _load_chunk(
    x: tl.tuple, x_gate: tl.tuple, residual: tl.tuple, N: tl.tensor, CENTER: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's chunk less its own mean, and that mean."""
    row, start_n = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N
    offs_n = start_n + tl.arange(0, BLOCK_N)
    values, mean = _load_input(x, x_gate, residual, row, offs_n, offs_n < N), tl.zeros((), tl.float32)
    if CENTER:
        values, means = _centered(values, offs_n < N, tl.minimum(N - start_n, BLOCK_N))
        mean = tl.sum(means)
    return values.to(tl.float32), mean


@triton.jit
def _awaited_stats(
    words: tl.tensor,
    row: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A row's mean and rstd, as `merge_moments` finds them."""
    means, squares = await_row(words, row, tl.cdiv(N, BLOCK_N), BLOCK_CHUNKS)
    mean = 0.0
    if CENTER:
        offs_chunk = tl.arange(0, BLOCK_CHUNKS)
        sizes = tl.maximum(_chunk_size(offs_chunk, N, BLOCK_N), 0).to(tl.float32)
        first_mean = tl.sum(tl.where(offs_chunk == 0, means, 0.0))
        mean = first_mean + _mean(tl.sum(sizes * (means - first_mean)), N)
        shifts = tl.where(sizes > 0, means - mean, 0.0)
        squares += sizes * shifts * shifts
    return mean, tl.rsqrt(_mean(tl.sum(squares), N) + eps)


@triton.jit
def chunk_moments(
    moments: tl.tensor,
    x: tl.tuple,
    x_gate: tl.tuple,
    residual: tl.tuple,
    grad: tl.tuple,
    gate: tl.tuple,
    weight: tl.tensor,
    N: tl.tensor,
    weight_offset: tl.tensor,
    CENTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """A chunk's mean, and the sums about it that are behind a wide row's statistics.

    With a program for each chunk, a few rows fill the GPU.
    """
    gdc_wait_and_launch(USE_GDC)
    num_chunks = tl.cdiv(N, BLOCK_N)
    row, start_n = tl.program_id(0) // num_chunks, tl.program_id(0) % num_chunks * BLOCK_N
    offs_n = start_n + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    values, mean = _load_chunk(x, x_gate, residual, N, CENTER, BLOCK_N)
    c1, wdy_sum = 0.0, 0.0
    if grad is not None:
        wdy = load_float(address_2d(grad, row, offs_n), mask) * _load_weight(weight, weight_offset, offs_n, N)
        if ACTIVATION is not None:
            wdy *= value_and_slope(_load_grouped(gate, row, offs_n, mask), ACTIVATION)[0]
        c1 = tl.sum(wdy * values)
        if CENTER:
            wdy_sum = tl.sum(wdy)

    moments += tl.program_id(0).to(tl.int64) * NUM_STATS
    tl.store(moments, mean)
    tl.store(moments + 1, tl.sum(values * values))
    tl.store(moments + 2, c1)
    tl.store(moments + 3, wdy_sum)


@triton.jit
def _chunk_size(offs_chunk: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.minimum(N - offs_chunk.to(tl.int64) * BLOCK_N, BLOCK_N)


@triton.jit
def merge_moments(
    stats: tl.tensor,
    moments: tl.tensor,
    N: tl.tensor,
    eps: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Moves each chunk's sums from its own mean to the row's. Unlike raw sums of squares, these do not cancel."""
    gdc_wait_and_launch(USE_GDC)
    row, num_chunks = tl.program_id(0).to(tl.int64), tl.cdiv(N, BLOCK_N)
    moments += row * num_chunks * NUM_STATS
    first_mean, acc = tl.load(moments), tl.zeros((BLOCK_CHUNKS,), tl.float32)  # Equal means then add nothing.
    for start_chunk in range(0, num_chunks, BLOCK_CHUNKS):
        offs_chunk = start_chunk + tl.arange(0, BLOCK_CHUNKS)
        means = tl.load(moments + offs_chunk * NUM_STATS, offs_chunk < num_chunks, first_mean)
        acc += _chunk_size(offs_chunk, N, BLOCK_N) * (means - first_mean)
    mean = first_mean + _mean(tl.sum(acc), N)

    squares = tl.zeros((BLOCK_CHUNKS,), tl.float32)
    c1 = tl.zeros((BLOCK_CHUNKS,), tl.float32)
    c2 = tl.zeros((BLOCK_CHUNKS,), tl.float32)
    for start_chunk in range(0, num_chunks, BLOCK_CHUNKS):
        offs_chunk = start_chunk + tl.arange(0, BLOCK_CHUNKS)
        pointers, mask = moments + offs_chunk * NUM_STATS, offs_chunk < num_chunks
        shift = tl.load(pointers, mask, mean) - mean
        wdy_sum = load_float(pointers + 3, mask)
        squares += load_float(pointers + 1, mask) + _chunk_size(offs_chunk, N, BLOCK_N) * shift * shift
        c1 += load_float(pointers + 2, mask) + shift * wdy_sum
        c2 += wdy_sum

    rstd = tl.rsqrt(_mean(tl.sum(squares), N) + eps)
    stats += row * NUM_STATS
    tl.store(stats, mean)
    tl.store(stats + 1, rstd)
    tl.store(stats + 2, _mean(tl.sum(c1), N) * rstd)
    tl.store(stats + 3, _mean(tl.sum(c2), N))


@triton.jit(do_not_specialize=["M"])
def sum_partials(
    out: tl.tensor, partials: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Column sums in a fixed order, where atomics would make a gradient differ from run to run."""
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_m in range(0, M, BLOCK_M):
        offs_m = start_m + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
        acc += load_float(partials + offs_m * N + offs_n[None, :], (offs_m < M) & (offs_n[None, :] < N))
    tl.store(out + offs_n, tl.sum(acc, 0), offs_n < N)
