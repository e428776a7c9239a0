"""The grouped GEMM: each tile of sorted rows times its expert's weight.

The gather of tokens, the bias, the gate and the scatter back to pair order are all options of one kernel, so that none
of them takes a pass over memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gated
from opweld.custom_ops.common.tensor_cores import accumulate
from opweld.custom_ops.common.tile_scheduler import grouped_tile
from opweld.custom_ops.common.tiles import address_2d, address_4d, load_float, load_tile, tile_source, tma_can_read
from opweld.custom_ops.moe.experts import config
from opweld.custom_ops.moe.experts.layer import Gate
from opweld.custom_ops.moe.experts.schedule import Schedule, list_bounds, read_tile, schedule_tiles
from opweld.custom_ops.moe.experts.sort import moe_sort, sort_rows
from opweld.custom_ops.moe.experts.weight_grad import bias_gradient, outer_products
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls import experts as fake
from opweld.fake_impls.checks import empty

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.moe.experts.hopper import launcher as hopper

_GROUP_M = tl.constexpr(8)


@triton.jit
def _load_weight(
    weight: tl.tuple,
    expert: tl.tensor,
    part: tl.tensor,
    start_n: tl.tensor,
    k: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A [BLOCK_K, BLOCK_N] tile, read along whichever dimension is contiguous."""
    if TRANSPOSED:
        tile = load_tile(weight, expert, part, k, start_n, K, N, BLOCK_K, BLOCK_N)
    else:
        tile = load_tile(weight, expert, part, start_n, k, N, K, BLOCK_N, BLOCK_K).T
    return tile


@triton.jit
def _epilogue(
    acc: tl.tensor,
    projection: tl.tensor,
    bias: tl.tuple,
    expert: tl.tensor,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    mask_m: tl.tensor,
    mask_n: tl.tensor,
    EXPERTS: tl.constexpr,
    PROJECTION_N: tl.constexpr,
) -> tl.tensor:
    """Add the bias, clear the rows of no expert, and keep the result for backward if asked."""
    if bias is not None:
        acc += load_float(address_2d(bias, tl.minimum(expert, EXPERTS - 1), offs_n), mask_n)
    acc = tl.where(expert < EXPERTS, acc, 0.0)
    if projection is not None:
        tl.store(projection + offs_m.to(tl.int64) * PROJECTION_N + offs_n, acc, mask_m & mask_n)
    return acc


@triton.jit(do_not_specialize=["M"])
def _grouped_gemm(
    out: tl.tensor,
    projection: tl.tensor,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    sorted_token_ids: tl.tensor,
    table: tl.tensor,
    M: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCATTER: tl.constexpr,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """With GATE "halves" a program multiplies by two tiles of BLOCK_N, one from each half of the weight.

    `sorted_token_ids` has the pair at each sorted row, without padding. With a TOP_K, `x` is gathered through it.
    """
    WEIGHT_N: tl.constexpr = 2 * N if GATE == "interleaved" else N
    NUM_PID_N: tl.constexpr = (WEIGHT_N + BLOCK_N - 1) // BLOCK_N
    num_pid_m = tl.load(table)

    for tile_id in tl.range(tl.program_id(0), num_pid_m * NUM_PID_N, tl.num_programs(0), flatten=FLATTEN):
        pid_m, pid_n = grouped_tile(tile_id, num_pid_m, NUM_PID_N, _GROUP_M)
        expert, start_m, end_m = read_tile(table, pid_m)
        start_n = pid_n * BLOCK_N
        owner = tl.minimum(expert, EXPERTS - 1)
        if TOP_K is not None:
            # Rows past the end repeat the last one, so that the loop loads without a row mask.
            tokens = tl.load(sorted_token_ids + tl.minimum(start_m + tl.arange(0, BLOCK_M), end_m - 1)) // TOP_K

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            if TOP_K is None:
                a = load_tile(x, 0, 0, start_m, k, M, K, BLOCK_M, BLOCK_K)
            else:
                offs_k = k + tl.arange(0, BLOCK_K)[None, :]
                mask_k = offs_k < K if K % BLOCK_K else tl.full((1, BLOCK_K), True, tl.int1)
                a = tl.load(address_4d(x, 0, 0, tokens[:, None], offs_k), mask_k, 0.0)
            b = _load_weight(weight, owner, 0, start_n, k, WEIGHT_N, K, BLOCK_N, BLOCK_K, TRANSPOSED)
            acc = accumulate(a, b, PRECISION, acc)
            if GATE == "halves":
                b = _load_weight(weight, owner, 1, start_n, k, WEIGHT_N, K, BLOCK_N, BLOCK_K, TRANSPOSED)
                up_acc = accumulate(a, b, PRECISION, up_acc)

        offs_m, offs_n = start_m + tl.arange(0, BLOCK_M)[:, None], start_n + tl.arange(0, BLOCK_N)[None, :]
        mask_m, mask_n = offs_m < end_m, offs_n < WEIGHT_N
        acc = _epilogue(acc, projection, bias, expert, offs_m, offs_n, mask_m, mask_n, EXPERTS, 2 * N)
        if GATE == "halves":
            up_acc = _epilogue(up_acc, projection, bias, expert, offs_m, N + offs_n, mask_m, mask_n, EXPERTS, 2 * N)
            result = gated(acc, up_acc, alpha, limit, up_offset, ACTIVATION)
        elif GATE == "interleaved":
            gate, up = acc.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
            result = gated(gate, up, alpha, limit, up_offset, ACTIVATION)
        else:
            result = acc

        if SCATTER:
            offs_m = tl.load(sorted_token_ids + offs_m, mask_m, 0)
        offs_out = start_n // BLOCK_N * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        tl.store(out + offs_m.to(tl.int64) * N + offs_out, result, mask_m & (offs_out < N))


class SortedRows:
    """Rows sorted by expert, and the products over them."""

    def __init__(self, sizes: Tensor, M: int, sorted_token_ids: Tensor | None, cover_leftovers: bool) -> None:
        self.sizes, self.M, self.sorted_token_ids, self.cover_leftovers = sizes, M, sorted_token_ids, cover_leftovers
        self.src_dst: Tensor | None = None
        """Each pair's row, if only some have one. Results then stay sorted, and are not scattered to their pairs."""
        self._schedule: Schedule | None = None
        self._bounds: Tensor | None = None

    @classmethod
    def of(
        cls, topk_ids: Tensor, num_experts: int, cover_leftovers: bool = False, max_pairs: int | None = None
    ) -> "SortedRows":
        """A row for each pair of a token and an expert that it chose, or for the first `max_pairs` of them."""
        sorted_token_ids, src_dst, sizes = outputs = fake.moe_sort(topk_ids, num_experts)
        moe_sort(outputs, topk_ids, num_experts)
        if max_pairs is None or max_pairs == topk_ids.numel():
            return cls(sizes, topk_ids.numel(), sorted_token_ids, cover_leftovers)
        rows = cls(sizes, max_pairs, sorted_token_ids[:max_pairs], cover_leftovers)
        rows.src_dst = src_dst
        return rows

    @property
    def scatters(self) -> bool:
        return self.src_dst is None

    def schedule(self, block_m: int) -> Schedule:
        if self._schedule is None or self._schedule.block_m != block_m:
            self._schedule = schedule_tiles(self.sizes, self.M, block_m, self.cover_leftovers)
        return self._schedule

    def multiplies_by_warpgroups(self, weight: Tensor, gate: Gate | None = None) -> bool:
        gpu = device_info(weight.device)
        return config.by_warpgroups(gpu, weight.dtype, self.M, len(weight)) and hopper.fits(weight, gate)

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        top_k: int | None = None,
        gate: Gate | None = None,
        projection: Tensor | None = None,
        scatter: bool = False,
    ) -> None:
        """Write `x @ weight[e].T + bias[e]` to `out`.

        With `top_k`, x has a row for each token. A `gate` halves the width, and `projection` receives what went into
        it. With `scatter`, `out` is in pair order.
        """
        gpu, (experts, _, K), N = device_info(x.device), weight.shape, out.shape[1]
        gathers, widens = top_k is not None, out.dtype != x.dtype
        if not widens and (gathers or tma_can_read(x)) and self.multiplies_by_warpgroups(weight, gate):
            order: Any = self.sorted_token_ids
            x = x if top_k is None else sort_rows(empty(x, (self.M, K)), x, order, top_k)
            schedule = self.schedule(hopper.BLOCK_M)
            hopper.multiply(out, x, weight, bias, schedule, gate, projection, order if scatter else None)
            return
        tiles = config.gemm_tiles(gpu, x.dtype, self.M, experts, gathers, widens)
        schedule = self.schedule(tiles.block_m)

        layout = None if gate is None else "interleaved" if gate.interleaved else "halves"
        parts = 2 if layout == "halves" else 1
        block_n, transposed = tiles.block_n // parts, fake.is_transposed(weight)
        matrices = weight.unflatten(1, (parts, weight.shape[1] // parts))
        num_tiles = schedule.max_tiles * ceil_div(matrices.shape[2], block_n)
        matrices, tile = (matrices.mT, (tiles.block_k, block_n)) if transposed else (matrices, (block_n, tiles.block_k))
        tma, x = gpu.has_tma and x.dtype != torch.float32, x[None, None]
        launch(
            _grouped_gemm,
            min(num_tiles, gpu.num_sms * tiles.programs_per_sm or num_tiles),
            x.device,
            out=out,
            projection=projection,
            x=tile_source(x, tiles.block_m, tiles.block_k, tma and top_k is None and tma_can_read(x)),
            weight=tile_source(matrices, *tile, tma and tma_can_read(matrices)),
            bias=strided(bias),
            sorted_token_ids=self.sorted_token_ids,
            table=schedule.table,
            M=self.M,
            **(gate or _NO_GATE).arguments(),
            GATE=layout,
            TOP_K=top_k,
            SCATTER=scatter,
            EXPERTS=experts,
            N=N,
            K=K,
            TRANSPOSED=transposed,
            PRECISION=dot_precision(x.dtype),
            FLATTEN=tiles.flatten,
            **tiles.arguments() | {"BLOCK_N": block_n},
        )

    def weight_gradient(self, out: Tensor, grad: Tensor, x: Tensor) -> None:
        """Of `x @ weight[e].T`."""
        out, a, b = (out.mT, x, grad) if fake.is_transposed(out) else (out, grad, x)
        if config.sums_by_warpgroups(device_info(x.device), x.dtype) and hopper.fits_outer(a, b):
            self._bounds = list_bounds(self.sizes, self.M) if self._bounds is None else self._bounds
            hopper.outer_products(out, a, b, self._bounds)
        else:
            outer_products(out, a, b, self.sizes)


_NO_GATE = Gate("silu", 1.0, None, 0.0, interleaved=False)


def group_gemm(out: Tensor, x: Tensor, weight: Tensor, sizes: Tensor, bias: Tensor | None) -> None:
    SortedRows(sizes, x.shape[0], None, cover_leftovers=True).multiply(out, x, weight, bias)


def group_gemm_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    weight_grads: bool,
) -> None:
    grad_x, grad_weight, grad_bias = outputs
    rows = SortedRows(sizes, x.shape[0], None, cover_leftovers=True)
    rows.multiply(grad_x, grad, weight.mT)
    if weight_grads:
        rows.weight_gradient(grad_weight, grad, x)
        if bias is not None:
            bias_gradient(grad_bias, grad, sizes)
