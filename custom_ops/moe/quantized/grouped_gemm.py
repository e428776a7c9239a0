"""The grouped GEMM with quantised weights, and the experts as two of them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.gemm.quantized.eight_bit import rounding_layout
from opweld.custom_ops.gemm.quantized.mainloop import gate_halves, mainloop, strips_of
from opweld.custom_ops.gemm.quantized.row_packing import views_of
from opweld.custom_ops.gemm.quantized.source import Source, aligned, source_of
from opweld.custom_ops.gemm.scaled.gemm import halves_of
from opweld.custom_ops.gemm.scaled.operands import Layer
from opweld.custom_ops.layers.glu import launchers as glu
from opweld.custom_ops.layers.quantize.launchers import quantize_rows
from opweld.custom_ops.moe.experts.combine import sum_pairs
from opweld.custom_ops.moe.experts.config import runs_unsorted
from opweld.custom_ops.moe.experts.grouped_gemm import SortedRows
from opweld.custom_ops.moe.experts.layer import Gate
from opweld.custom_ops.moe.experts.schedule import read_tile
from opweld.custom_ops.moe.quantized import config
from opweld.custom_ops.moe.scaled.layer import Projection, run_experts, scaled_group_gemm
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty
from opweld.fake_impls.quantize import empty_rows
from opweld.fake_impls.weight_layout import RowLayout


@triton.jit
def _quantized_grouped_gemm(
    out: tl.tensor,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    topk_ids: tl.tensor,
    sorted_token_ids: tl.tensor,
    table: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    F: tl.constexpr,
    TOP_K: tl.constexpr,
    SCATTER: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The tiles of rows are in `table`, or else each pair is one.

    Given `sorted_token_ids`, `x` is in the order of the pairs, and with SCATTER so is `out`. Otherwise they are sorted.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    OUT_BLOCK_N: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    NUM_PID_N: tl.constexpr = (N + OUT_BLOCK_N - 1) // OUT_BLOCK_N
    gdc_wait_and_launch(USE_GDC)
    pid_m, pid_n = tl.program_id(0) // NUM_PID_N, tl.program_id(0) % NUM_PID_N
    if table is None:
        expert, start_m, end_m = tl.load(topk_ids + pid_m), pid_m, pid_m + 1
        if (expert < 0) | (expert >= EXPERTS):
            return
    else:
        if pid_m >= tl.load(table):
            return
        expert, start_m, end_m = read_tile(table, pid_m)
    pairs = start_m + tl.arange(0, BLOCK_M)
    mask_m, owner = pairs < end_m, tl.minimum(expert, EXPERTS - 1)
    if sorted_token_ids is not None:
        pairs = tl.load(sorted_token_ids + pairs, mask_m, 0)

    strips, is_up = strips_of(pid_n, N, F, BLOCK_N, GATED)
    strips += tl.where(is_up, N // F.strip, 0)
    rows = address_2d(x, pairs // TOP_K, 0)
    acc = mainloop(
        weight, F, owner, strips, rows, (mask_m, x[2]), 0, BLOCK_M, F.inputs, SLICES, BLOCK_K, STAGES, PRECISION
    )
    if bias is not None:
        lanes = tl.arange(0, BLOCK_N)[:, None]
        offs_n = pid_n * OUT_BLOCK_N + lanes % OUT_BLOCK_N
        acc += load_float(address_2d(bias, owner, lanes // OUT_BLOCK_N * N + offs_n), offs_n < N)
    if GATED:
        acc = gate_halves(acc, alpha, limit, up_offset, ACTIVATION)
    offs_n = pid_n * OUT_BLOCK_N + tl.arange(0, OUT_BLOCK_N)[:, None]
    if not SCATTER:
        pairs = start_m + tl.arange(0, BLOCK_M)
    pointers = out + pairs[None, :].to(tl.int64) * N + offs_n
    tl.store(pointers, tl.where(expert < EXPERTS, acc, 0.0), mask_m[None, :] & (offs_n < N))


def _multiply(
    out: Tensor,
    x: Tensor,
    weight: Source,
    bias: Tensor | None,
    routing: SortedRows | Tensor,
    top_k: int | None = None,
    gate: Gate | None = None,
) -> None:
    """`routing` gives each row of `out` its expert: by runs of sorted rows, or else by the pairs' ids.

    With `top_k`, x has a row for each token, and otherwise it is ordered as `out` is.
    """
    gpu, experts, (M, N) = device_info(x.device), weight.tensors[0].shape[0], out.shape
    tiles = config.expert_tiles(gpu, x.dtype, weight.format, M, experts)
    if isinstance(routing, SortedRows):
        topk_ids, scatters = None, routing.scatters
        sorted_token_ids = routing.sorted_token_ids if scatters or top_k is not None else None
        table, num_pid_m, _ = routing.schedule(tiles.block_m)
    else:
        topk_ids, sorted_token_ids, table, num_pid_m, scatters = routing, None, None, M, True
    launch(
        _quantized_grouped_gemm,
        num_pid_m * ceil_div(2 * N if gate else N, tiles.block_n),
        x.device,
        out=out,
        x=strided(x),
        weight=weight.tensors,
        bias=strided(bias),
        topk_ids=contiguous(topk_ids),
        sorted_token_ids=sorted_token_ids,
        table=table,
        **(gate.arguments() if gate else NO_GATING),
        F=weight.format,
        TOP_K=top_k or 1,
        SCATTER=scatters,
        EXPERTS=experts,
        N=N,
        PRECISION=dot_precision(x.dtype),
        **tiles.arguments(),
        **pdl_options(gpu),
    )


def quantized_group_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, outputs: int, sizes: Tensor, bias: Tensor | None
) -> None:
    if (rounding := rounding_layout(layout, x)) and not rounding.static:
        quantize_rows(rounded := empty_rows(x, x.shape, rounding.activations), x, rounding.activations, None)
        scaled_group_gemm(
            out, *rounded, *views_of(aligned(weight), rounding, outputs, x.shape[1])[:2], sizes, None, bias
        )
    elif out.numel():
        rows = SortedRows(sizes, x.shape[0], None, cover_leftovers=True)
        _multiply(out, x, source_of(weight, layout, outputs, x.shape[1]), bias, rows)


def quantized_moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_layout: str,
    w2_layout: str,
    width: int,
    topk_weights: Tensor,
    topk_ids: Tensor,
    b13: Tensor | None,
    b2: Tensor | None,
    *rest: Any,
) -> None:
    gate, (residual, max_pairs) = Gate(*rest[:5]), rest[5:]
    experts, hidden_size, top_k, count = w2.shape[0], x.shape[1], topk_ids.shape[1], topk_ids.numel()
    layouts, rows = (rounding_layout(w13_layout, x), rounding_layout(w2_layout, x)), None
    if count and (all(layouts) or not runs_unsorted(count, top_k, experts)):
        rows = SortedRows.of(topk_ids, experts, max_pairs=max_pairs)
        count = rows.M
    results = empty(x, (count, hidden_size))
    if count and rows and layouts[0] and layouts[1]:
        up, down = (
            _projection(w13, layouts[0], 2 * width, hidden_size, b13),
            _projection(w2, layouts[1], hidden_size, width, b2),
        )
        run_experts(results, x, topk_ids, rows, up, down, gate)
    elif count:
        hidden, routing = empty(x, (count, width)), rows or topk_ids
        first = source_of(w13, w13_layout, 2 * width, hidden_size)
        if gate.interleaved or width % first.format.strip:
            # A tile takes whole strips of the gate and of the up layer, and these weights have none.
            both = empty(x, (count, 2 * width), torch.float32)
            _multiply(both, x, first, b13, routing, top_k)
            glu.gated_activation(hidden, *halves_of(both, gate.interleaved), *rest[:4])
        else:
            _multiply(hidden, x, first, b13, routing, top_k, gate)
        _multiply(results, hidden, source_of(w2, w2_layout, hidden_size, width), b2, routing)
    sum_pairs(out, results, topk_ids, experts, topk_weights, residual, rows.src_dst if rows else None)


def _projection(weight: Tensor, layout: RowLayout, outputs: int, inputs: int, bias: Tensor | None) -> Projection:
    codes, scales, static_scale = views_of(aligned(weight), layout, outputs, inputs)
    return Projection(Layer(codes, scales, bias), layout.activations, static_scale)
