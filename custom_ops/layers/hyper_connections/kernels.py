"""The collapse of the streams, the gates of their mixing, and that mixing."""

import triton
import triton.language as tl

from opweld.custom_ops.common.numerics import INFINITY
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d, address_3d, load_float
from opweld.custom_ops.layers.hyper_connections.projection import logits_of


@triton.jit
def _normalized(matrices: tl.tensor, inside: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.where(inside, matrices / (tl.sum(matrices, AXIS, keep_dims=True) + eps), 0.0)


@triton.jit
def _store_gates(
    post: tl.tensor,
    comb: tl.tensor,
    gating: tl.tuple,
    tokens: tl.tensor,
    token_count: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Tiles are [tokens, rows, columns]."""
    LOGIT_COUNT: tl.constexpr = (2 + STREAMS) * STREAMS
    rows, columns = tl.arange(0, PADDED_STREAMS)[None, :, None], tl.arange(0, PADDED_STREAMS)[None, None, :]
    has_column = (tokens < token_count) & (columns < STREAMS)
    gates = 2 * tl.sigmoid(logits_of(gating, tokens, STREAMS + columns, has_column, 1, LOGIT_COUNT, SPLITS))
    tl.store(post + tokens * STREAMS + columns, gates, has_column)

    inside, cells = has_column & (rows < STREAMS), rows * STREAMS + columns
    logits = logits_of(gating, tokens, 2 * STREAMS + cells, inside, 2, LOGIT_COUNT, SPLITS)
    logits = tl.where(columns < STREAMS, logits, -INFINITY)
    matrices = _normalized(tl.exp(logits - tl.max(logits, 2, keep_dims=True)), inside, 0.0, 2)
    matrices = _normalized(tl.where(inside, matrices + eps, 0.0), inside, eps, 1)
    for _ in range(1, iterations):
        matrices = _normalized(_normalized(matrices, inside, eps, 2), inside, eps, 1)
    tl.store(comb + tokens * (STREAMS * STREAMS) + cells, matrices, inside)


@triton.jit
def _token_and_channels(
    program: tl.tensor, channel_count: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    tiles = tl.cdiv(channel_count, CHANNELS)
    return (program // tiles).to(tl.int64), (program % tiles).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit(do_not_specialize=["token_count", "gate_programs", "iterations"])
def collapse(
    out: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    flat: tl.tuple,
    products: tl.tensor,
    squares: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    token_count: tl.tensor,
    channel_count: tl.tensor,
    gate_programs: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    LOGIT_COUNT: tl.constexpr,
    SPLITS: tl.constexpr,
    GATE_TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The first programs run Sinkhorn's iterations, a long chain of small steps, while the others read the streams."""
    gating = (products, squares, base, scale, tl.cast(channel_count, tl.float32) * STREAMS, norm_eps)
    gdc_wait_and_launch(USE_GDC)
    if tl.program_id(0) >= gate_programs:
        token, channels = _token_and_channels(tl.program_id(0) - gate_programs, channel_count, CHANNELS)
        streams = tl.arange(0, PADDED_STREAMS)
        gates = tl.sigmoid(logits_of(gating, token, streams, streams < STREAMS, 0, LOGIT_COUNT, SPLITS)) + eps
        total = tl.zeros((CHANNELS,), tl.float32)
        for stream in tl.static_range(STREAMS):
            x = load_float(address_2d(flat, token, stream * channel_count + channels), channels < channel_count)
            total += tl.sum(tl.where(streams == stream, gates, 0.0)) * x
        tl.store(out + token * channel_count + channels, total, channels < channel_count)
    elif post is not None:
        tokens = tl.program_id(0).to(tl.int64) * GATE_TOKENS + tl.arange(0, GATE_TOKENS)[:, None, None]
        _store_gates(post, comb, gating, tokens, token_count, iterations, eps, STREAMS, PADDED_STREAMS, SPLITS)


@triton.jit
def mix(
    out: tl.tensor,
    streams: tl.tuple,
    update: tl.tuple,
    post: tl.tuple,
    comb: tl.tuple,
    channel_count: tl.tensor,
    STREAMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """Each stream is a vector of its own, so that a thread holds the same channels of all."""
    token, channels = _token_and_channels(tl.program_id(0), channel_count, CHANNELS)
    inside = channels < channel_count
    gdc_wait_and_launch(USE_GDC)
    block, sources = load_float(address_2d(update, token, channels), inside), ()
    for source in tl.static_range(STREAMS):
        sources += (load_float(address_3d(streams, token, source, channels), inside),)  # type: ignore[assignment]
    for target in tl.static_range(STREAMS):
        total = tl.load(address_2d(post, token, target)).to(tl.float32) * block
        for source in tl.static_range(STREAMS):
            total += tl.load(address_3d(comb, token, source, target)).to(tl.float32) * sources[source]
        tl.store(out + (token * STREAMS + target) * channel_count + channels, total, inside)
