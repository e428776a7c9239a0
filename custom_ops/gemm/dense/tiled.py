"""Launches of the tiled GEMM: the staging of its operands, the product itself, and its split-K reduction."""

import math

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import TMA_ALIGNMENT
from opweld.custom_ops.gemm.dense import config, kernels
from opweld.custom_ops.gemm.dense.epilogue import Epilogue, Layer
from opweld.custom_ops.gemm.dense.operands import Operand, side_by_side
from opweld.custom_ops.gemm.dense.staging import staged
from opweld.custom_ops.runtime.devices import DeviceInfo, device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty


def multiply(
    out: Tensor, a: Operand, b: Operand, bias: Tensor | None, epilogue: Epilogue, batch: tuple[int, int]
) -> None:
    """Fill `out`, which is contiguous, with the products of `a`'s lines and `b`'s."""
    _multiply(out, a, b, bias, epilogue, batch, None)


def multiply_layer(out: Tensor, layer: Layer, x: Tensor, epilogue: Epilogue) -> None:
    weight, bias = layer
    if epilogue.up is None:
        b, gate_part = Operand.of(weight, weight.shape, weight.stride()), None
    else:
        b, gate_part = side_by_side(weight, epilogue.up[0])
    _multiply(out, Operand.of(x, x.shape, x.stride()), b, bias, epilogue, (1, 1), gate_part)


def multiply_bounded(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, bound: Tensor, axis: str) -> None:
    """`a @ b.T + bias`, in a's dtype or float32. Along `axis`, "M" or "K", it stops at the tile that holds `bound`."""
    left, right = (Operand.of(each, each.shape, each.stride()) for each in (a, b))
    _multiply(out, left, right, bias, Epilogue(), (1, 1), None, bound, axis)


def _multiply(
    out: Tensor,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    epilogue: Epilogue,
    batch: tuple[int, int],
    gate_part: int | None,
    bound: Tensor | None = None,
    bounded: str | None = None,
) -> None:
    """`gate_part` is which of `b`'s two matrices is the gate's weight, if the product is gated."""
    gpu, parts = device_info(out.device), 1 if gate_part is None else 2
    (M, K), N = a.shape[2:], b.shape[2]
    # As in cuBLAS, a product with a vector keeps all of float32's bits.
    dtype = a.base.dtype
    precision = "ieee" if dtype == torch.float32 and 1 in (M, N, K) else dot_precision(dtype)
    problem = config.Problem(math.prod(batch), M, N, K, parts, dtype.itemsize)
    is_tf32 = precision == "rounded_tf32"
    if is_tf32 or dtype != torch.float32:
        a, b, tma = _for_tensor_cores(gpu, problem, a, b, is_tf32)
    else:
        b, tma = _for_plain_products(problem, b), False

    plan = config.plan_of(gpu, problem, tma, bounded)
    tiles, shape = plan.tiles, (plan.split_k, problem.batch, M, N)
    written, in_kernel = (out, epilogue) if plan.split_k == 1 else (empty(out, shape, torch.float32), Epilogue())
    target = Operand.of(written, shape, [math.prod(shape[dim + 1 :]) for dim in range(4)])
    # A residual takes the shared memory that the results would wait in.
    adds = in_kernel.residual is not None or in_kernel.gate is not None
    stores_by_tma = tma and not adds and N * written.element_size() % TMA_ALIGNMENT == 0
    subtiles = config.epilogue_subtile(gpu, problem, tiles, written.element_size(), stores_by_tma) if tma else 1
    launch(
        kernels.tiled_gemm,
        min(plan.num_tiles, gpu.num_sms) if tma else plan.num_tiles,
        out.device,
        out=target.argument(1, tiles.block_m, tiles.block_n // subtiles, stores_by_tma),
        a=a.argument(1, tiles.block_m, tiles.block_k, tma, is_tf32),
        b=b.argument(parts, tiles.block_n, tiles.block_k, tma, is_tf32),
        bias=contiguous(bias) if plan.split_k == 1 else None,
        up_bias=in_kernel.up and contiguous(in_kernel.up[1]),
        **in_kernel.residual_arguments(out),
        batch_size=problem.batch,
        inner_size=batch[1],
        M=M,
        N=N,
        K=K,
        bound=bound,
        split_k=plan.split_k,
        k_tiles=plan.k_tiles,
        **in_kernel.function,
        BOUNDED=bounded,
        GATE_PART=gate_part,
        A_TRANSPOSED=a.transposed,
        B_TRANSPOSED=b.transposed,
        PRECISION="tma_tf32" if is_tf32 and tma else precision,
        GROUP_M=tiles.group_m,
        EPILOGUE_SUBTILE=subtiles,
        PERSISTENT=tma,
        **tiles.arguments(),
        **pdl_options(gpu),
    )
    if plan.split_k > 1:
        split_k_reduce(out, written, N, bias, epilogue)


def _for_tensor_cores(
    gpu: DeviceInfo, problem: config.Problem, a: Operand, b: Operand, is_tf32: bool
) -> tuple[Operand, Operand, bool]:
    """The operands, and whether TMA reads them. It does on Hopper, unless it needs a copy that would not pay."""
    # TF32 products take no transposed tile. Two transposed parts are not one tile in shared memory.
    copies_a = not a.suits_tma or (a.transposed and is_tf32)
    copies_b = not b.suits_tma or (b.transposed and (is_tf32 or problem.parts > 1))
    lines = max(copies_a * math.prod(a.shape[:3]), copies_b * math.prod(b.shape[:3]))
    if not gpu.is_hopper or not config.staging_pays(problem, lines):
        return a, b, False
    return staged(a) if copies_a else a, staged(b) if copies_b else b, True


def _for_plain_products(problem: config.Problem, b: Operand) -> Operand:
    """A warp's threads take neighbouring columns, which share banks of shared memory unless they are contiguous."""
    if b.transposed or not config.staging_pays(problem, math.prod(b.shape[:3])):
        return b
    return staged(b.swapped()).swapped()


def split_k_reduce(out: Tensor, partials: Tensor | None, N: int, bias: Tensor | None, epilogue: Epilogue) -> None:
    launch(
        kernels.split_k_reduce,
        ceil_div(out.numel(), config.REDUCE_BLOCK),
        out.device,
        out=out,
        partials=partials,
        bias=contiguous(bias),
        split_k=0 if partials is None else partials.shape[0],
        numel=out.numel(),
        N=N,
        **epilogue.residual_arguments(out),
        ACTIVATION=epilogue.function["ACTIVATION"],
        BLOCK=config.REDUCE_BLOCK,
        **pdl_options(device_info(out.device)),
    )
