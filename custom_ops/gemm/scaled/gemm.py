"""One scaled product: which kernel takes it, and that kernel's launch."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.activations.glu import gating_arguments
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.quantization import Quantization
from opweld.custom_ops.gemm.dense import epilogue as dense
from opweld.custom_ops.gemm.scaled import config, kernels
from opweld.custom_ops.gemm.scaled.operands import Epilogue, Groups, Layer, Output, Scaled
from opweld.custom_ops.layers.glu import launchers as glu
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import as_bytes, ceil_div, launch, strided
from opweld.fake_impls.checks import empty
from opweld.fake_impls.quantize import SCALE_BLOCK, blocks_in

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.gemm.scaled.hopper import launcher as hopper


def multiply(
    outs: Sequence[Output],
    x: Scaled,
    layers: Sequence[Layer],
    epilogue: Epilogue = Epilogue(),  # noqa: B008  (it is immutable)
    groups: Groups | None = None,
    k_bounds: Tensor | None = None,
    extension: dense.Extension | None = None,
) -> None:
    """With `k_bounds`, expert e has the steps of K from `k_bounds[e]` to the next, and the result `out[e]`.

    Only Hopper's kernel takes an `extension`, in bfloat16, or writes a gated product's projections to further `outs`.
    """
    if not any(out.values.numel() for out in outs):
        return
    x, gpu, first = x.as_matrix(), device_info(x.codes.device), outs[0]
    operands, dtype = [*layers, epilogue.up] if epilogue.up else layers, first.dtype or first.values.dtype
    by_warpgroups = gpu.specializes_warps and hopper.fits(x, operands, dtype)
    assert by_warpgroups or (extension is None and len(outs) == len(layers))
    if len(layers) > 1 and not by_warpgroups:
        for out, layer in zip(outs, layers, strict=True):
            multiply([out], x, [layer])
        return

    (M, K), widths, gated = x.codes.shape, [layer.width for layer in layers], epilogue.up is not None
    experts, stacked = len(layers[0].codes), 1 if k_bounds is None else len(k_bounds) - 1
    if by_warpgroups:
        by_blocks = x.scales.shape[1] > 1 or layers[0].by_blocks
        tiles = config.warpgroup_tiles(gpu, M * stacked, experts, widths, gated, first.scales is not None, by_blocks)
    else:
        tiles = config.portable_tiles(M, experts, gated)
    integers = x.codes.dtype == torch.int8
    tiling = config.Tiling(
        len(layers),
        gated,
        *tiles[:4],
        tiles.group_m,
        integers,
        widens=not integers and (dtype == torch.float32 or not gpu.has_fp8),
        x_by_blocks=x.scales.shape[1] > 1,
        weight_by_blocks=layers[0].by_blocks,
        quantization=None if first.scales is None else Quantization.of("fp8-block128", gpu),
        rank=extension[0].shape[1] if extension else 0,
    )
    table, num_pid_m = groups.schedule(tiles.block_m)[:2] if groups else (None, ceil_div(M, tiles.block_m))
    num_pid_n = sum(ceil_div(width, tiling.block_n) for width in widths)
    shared: dict[str, Any] = {
        "out_scales": first.scales,
        "static_scale": strided(None if first.static_scale is None else first.static_scale.reshape(-1)),
        **dense.Epilogue(residual=epilogue.residual, gate=epilogue.gate).residual_arguments(first.values),
        "table": table,
        "k_bounds": k_bounds,
        "scatter": groups and groups.scatter,
        "experts": experts * stacked,
        "M": M,
        "num_pid_n": num_pid_n,
        "k_tiles": blocks_in(K),
        **epilogue.function,
        "OUT_DTYPE": getattr(tl, str(dtype).removeprefix("torch.")),
        **pdl_options(gpu),
    }
    values = [out.values if out.scales is None else as_bytes(out.values) for out in outs]
    if by_warpgroups:
        hopper.multiply(values, x, operands, extension, tiling, stacked * num_pid_m * num_pid_n, **shared)
        return
    launch(
        kernels.scaled_gemm,
        stacked * num_pid_m * num_pid_n,
        x.codes.device,
        out=values[0],
        x=strided(as_bytes(x.codes)),
        x_scales=strided(x.scales),
        **dict(zip(("weight", "weight_scales", "bias"), _strided_layer(layers[0]), strict=True)),
        **dict(zip(("up_weight", "up_scales", "up_bias"), _strided_layer(epilogue.up), strict=True)),
        N=widths[0],
        K=K,
        T=tiling,
        num_warps=config.PORTABLE_WARPS,
        num_stages=tiles.stages,
        **shared,
    )


def parts_evenly(layer: Layer) -> bool:
    """Whether no block of its scales lies in both of its halves."""
    return not layer.by_blocks or layer.width % (2 * SCALE_BLOCK) == 0


def multiply_halves(
    out: Output, x: Scaled, layer: Layer, gating: Sequence[Any], groups: Groups | None = None, interleaved: bool = False
) -> None:
    """The gated activation of a layer that holds a gate and its up layer."""
    if parts_evenly(layer) and not interleaved:
        gate, up = layer.halves()
        multiply([out], x, [gate], Epilogue(gating_arguments(*gating), up), groups)
        return
    both = empty(out.values, (*out.values.shape[:-1], layer.width))
    multiply([Output(both)], x, [layer], groups=groups)
    glu.gated_activation(out.values, *halves_of(both, interleaved), *gating)


def halves_of(both: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    width = both.shape[-1] // 2
    return (both[..., 0::2], both[..., 1::2]) if interleaved else (both[..., :width], both[..., width:])


def _strided_layer(layer: Layer | None) -> tuple[Any, ...]:
    return (strided(as_bytes(layer.codes)), strided(layer.scales), strided(layer.bias)) if layer else (None,) * 3
