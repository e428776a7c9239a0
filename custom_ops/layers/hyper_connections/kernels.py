"""The collapse of the streams, the gates of their mixing, and that mixing."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.custom_ops.layers.hyper_connections.projection import logits_of


@triton.jit
def _normalized(matrices: tl.tensor, mask: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.where(mask, matrices / (tl.sum(matrices, AXIS, keep_dims=True) + eps), 0.0)


@triton.jit
def _store_gates(
    post: tl.tensor,
    comb: tl.tensor,
    gating: tl.tuple,
    offs_m: tl.tensor,
    M: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    STREAMS_PADDED: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """Tiles are [tokens, rows, columns]."""
    N: tl.constexpr = (2 + STREAMS) * STREAMS
    offs_i, offs_j = tl.arange(0, STREAMS_PADDED)[None, :, None], tl.arange(0, STREAMS_PADDED)[None, None, :]
    column_mask = (offs_m < M) & (offs_j < STREAMS)
    gates = 2 * tl.sigmoid(logits_of(gating, offs_m, STREAMS + offs_j, column_mask, 1, N, SPLIT_K))
    tl.store(post + offs_m * STREAMS + offs_j, gates, column_mask)

    mask, offs_ij = column_mask & (offs_i < STREAMS), offs_i * STREAMS + offs_j
    logits = logits_of(gating, offs_m, 2 * STREAMS + offs_ij, mask, 2, N, SPLIT_K)
    logits = tl.where(offs_j < STREAMS, logits, -INFINITY)
    matrices = _normalized(tl.exp(logits - tl.max(logits, 2, keep_dims=True)), mask, 0.0, 2)
    matrices = _normalized(tl.where(mask, matrices + eps, 0.0), mask, eps, 1)
    for _ in range(1, iterations):
        matrices = _normalized(_normalized(matrices, mask, eps, 2), mask, eps, 1)
    tl.store(comb + offs_m * (STREAMS * STREAMS) + offs_ij, matrices, mask)


@triton.jit
def _locate_tile(pid: tl.tensor, hidden_size: tl.tensor, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    num_pid_d = tl.cdiv(hidden_size, BLOCK_D)
    return (pid // num_pid_d).to(tl.int64), (pid % num_pid_d).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)


@triton.jit(do_not_specialize=["M", "gate_programs", "iterations"])
def collapse(
    out: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    flat: tl.tuple,
    products: tl.tensor,
    squares: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    M: tl.tensor,
    hidden_size: tl.tensor,
    gate_programs: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    STREAMS: tl.constexpr,
    STREAMS_PADDED: tl.constexpr,
    N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The first programs run Sinkhorn's iterations, a long chain of small steps, while the others read the streams."""
    gating = (products, squares, base, scale, tl.cast(hidden_size, tl.float32) * STREAMS, norm_eps)
    gdc_wait_and_launch(USE_GDC)
    if tl.program_id(0) >= gate_programs:
        token, offs_d = _locate_tile(tl.program_id(0) - gate_programs, hidden_size, BLOCK_D)
        offs_stream = tl.arange(0, STREAMS_PADDED)
        gates = tl.sigmoid(logits_of(gating, token, offs_stream, offs_stream < STREAMS, 0, N, SPLIT_K)) + eps
        acc = tl.zeros((BLOCK_D,), tl.float32)
        for stream in tl.static_range(STREAMS):
            x = load_float(address_2d(flat, token, stream * hidden_size + offs_d), offs_d < hidden_size)
            acc += tl.sum(tl.where(offs_stream == stream, gates, 0.0)) * x
        tl.store(out + token * hidden_size + offs_d, acc, offs_d < hidden_size)
    elif post is not None:
        offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
        _store_gates(post, comb, gating, offs_m, M, iterations, eps, STREAMS, STREAMS_PADDED, SPLIT_K)


@triton.jit
def mix(
    out: tl.tensor,
    streams: tl.tuple,
    update: tl.tuple,
    post: tl.tuple,
    comb: tl.tuple,
    hidden_size: tl.tensor,
    STREAMS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Each stream is a vector of its own, so that a thread holds the same channels of all."""
    token, offs_d = _locate_tile(tl.program_id(0), hidden_size, BLOCK_D)
    mask = offs_d < hidden_size
    gdc_wait_and_launch(USE_GDC)
    updates, sources = load_float(address_2d(update, token, offs_d), mask), ()
    for source in tl.static_range(STREAMS):
        sources += (load_float(address_3d(streams, token, source, offs_d), mask),)  # type: ignore[assignment]
    for target in tl.static_range(STREAMS):
        acc = tl.load(address_2d(post, token, target)).to(tl.float32) * updates
        for source in tl.static_range(STREAMS):
            acc += tl.load(address_3d(comb, token, source, target)).to(tl.float32) * sources[source]
        tl.store(out + (token * STREAMS + target) * hidden_size + offs_d, acc, mask)
