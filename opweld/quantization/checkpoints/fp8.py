"""`quant_method` "fp8" and "mxfp8", which several libraries write, with scales that mean different things."""

from functools import partial

import torch

from opweld.quantization.checkpoints.floats import MX_GROUP, read_fp8, read_mxfp4
from opweld.quantization.checkpoints.inputs import rounding_inputs
from opweld.quantization.checkpoints.matrix import Codes, Reader, Stored
from opweld.quantization.checkpoints.settings import Block, Settings

_E4M3_NAMES = ("e4m3", "float8_e4m3", "float8_e4m3fn", "fp8")
# They repeat what the tensors' dtypes and shapes say, and those are checked.
_RESTATED = ("bits", "data_type", "desc_act", "group_size", "is_checkpoint_fp8_serialized", "weight_per_tensor")


def fp8(settings: Settings) -> Reader:
    if "weight_scale_semantics" in settings or "weight_scale_method" in settings:
        return _dividing(settings)
    scheme = settings.get("activation_scheme")
    return rounding_inputs(
        _multiplying(settings, (128, 128)), "fp8" if scheme in ("static", "dynamic") else None, scheme == "static"
    )


def mxfp8(settings: Settings) -> Reader:
    return _multiplying(settings, (1, MX_GROUP))


def _dividing(settings: Settings) -> Reader:
    """GPTQModel's, whose `weight_scale_inv` is what its name says."""
    settings.choice("weight_scale_semantics", ("inverse",), "inverse")
    settings.choice("method", ("fp8",), "fp8")
    default = "block" if settings.get("weight_block_size") else "row"
    method = settings.choice("weight_scale_method", ("tensor", "row", "block"), default)
    block = settings.block("weight_block_size") if method == "block" else (1 if method == "row" else None, None)
    _finish(settings)
    return partial(read_fp8, scale="weight_scale_inv", block=block, divides=True)


def _multiplying(settings: Settings, default: Block) -> Reader:
    """That of transformers, DeepSeek, AutoFP8 and auto-round. Every scale multiplies, `weight_scale_inv` too."""
    block = settings.block("weight_block_size") if settings.get("weight_block_size") not in (None, []) else None
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    settings.choice("expert_dtype", ("fp8", "fp4"), "fp8")
    settings.choice("store_dtype", ("fp8",), "fp8")
    _finish(settings)

    def read(stored: Stored) -> Codes:
        scale = next((name for name in ("weight_scale", "scale") if name in stored.tensors), "weight_scale_inv")
        if "weight" in stored.tensors and stored.tensors["weight"].dtype == torch.int8:  # DeepSeek-V4's experts
            return read_mxfp4(stored, "weight", scale)
        return read_fp8(stored, scale, block or _unstated_block(stored, scale, default))

    return read


def _unstated_block(stored: Stored, scale: str, default: Block) -> Block:
    """AutoFP8 and vLLM then mean one scale for the tensor or for each output, and transformers its default block."""
    shape = stored.tensors[scale].shape if scale in stored.tensors else torch.Size()
    if shape.numel() == 1:
        return None, None
    # A vector of `weight_scale_inv` is left out: only GPTQModel writes one, and that divides.
    if shape == (stored.outputs, 1) or (shape == (stored.outputs,) and scale == "weight_scale"):
        return 1, None
    return default


def _finish(settings: Settings) -> None:
    for key in ("fmt", "format", "checkpoint_format"):
        settings.choice(key, _E4M3_NAMES, "e4m3")
    settings.choice("sym", (True,), True)
    settings.finish(*_RESTATED)
