"""compressed-tensors, whose configuration has groups of layers that are each quantised in their own way."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.checkpoints import floats
from opweld.checkpoints.matrix import Codes, Reader, Stored, fields_of, group_size_of
from opweld.checkpoints.refusals import check_choice, unsupported
from opweld.custom_ops.runtime.launch import ceil_div

Block = tuple[int | None, int | None]

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_ZEROS = "weight_zero_point"


def compressed_tensors(config: Mapping[str, Any]) -> Reader:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported("the sparsity_config's format", sparsity)
    if transforms := config.get("transform_config"):
        raise unsupported("transform_config", list(transforms.get("config_groups", transforms)))
    config = config.get("quantization_config", config)  # the oldest releases nest it
    readers: dict[str, Reader] = {}
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, Mapping):
            raise unsupported(f"the config group {name}", group)
        if group.get("weights"):
            check_choice("compressed-tensors' format", group.get("format") or config.get("format"), _FORMATS)
            readers |= dict.fromkeys(group.get("targets", ()), _group_reader(group["weights"]))
    patterns = sorted(target for target in readers if target.startswith("re:"))

    def read(stored: Stored) -> Codes:
        # A name goes before a pattern, and a pattern before a class.
        names = (stored.name, stored.module_name)
        matching = [pattern for pattern in patterns if any(re.match(pattern[3:], name) for name in names)]
        for target in (*names, *matching, stored.module_class):
            if target in readers:
                return _read_with_extras(stored, readers[target])
        raise ValueError(f"{stored.name} is quantised, but no config group targets it")

    return read


def _group_reader(weights: Mapping[str, Any]) -> Reader:
    kind, bits, block = weights.get("type", "int"), weights.get("num_bits", 8), _block(weights)
    check_choice("the weights' type", kind, ("int", "float"))
    check_choice("the weights' num_bits", bits, (4, 8))
    symmetric = weights.get("symmetric", True)
    if kind == "int":
        return partial(_read_integers, bits=bits, block=block, symmetric=symmetric)
    check_choice("symmetric, for floats,", symmetric, (True,))
    if bits == 8:
        return partial(floats.read_fp8, scale="weight_scale", height=block[0], width=block[1])
    check_choice("the block of FP4 weights", block, ((1, floats.NVFP4_GROUP), (1, floats.MXFP4_GROUP)))
    if block[1] == floats.MXFP4_GROUP:
        return partial(floats.read_mxfp4, weight="weight_packed", scale="weight_scale")
    return partial(floats.read_nvfp4, weight="weight_packed", global_scale="weight_global_scale", divides=True)


def _block(weights: Mapping[str, Any]) -> Block:
    """The outputs and inputs that share a scale."""
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    check_choice("the weights' strategy", strategy, _STRATEGIES)
    if strategy == "block":
        return floats.block_of(weights.get("block_structure"))
    if strategy == "tensor":
        return None, None
    return 1, None if strategy == "channel" else group_size_of(size)


def _read_with_extras(stored: Stored, reader: Reader) -> Codes:
    if "weight_shape" in stored.tensors:
        shape, needed = stored.tensors.pop("weight_shape").tolist(), [stored.outputs, stored.inputs]
        if shape != needed:
            raise ValueError(f"{stored.name}.weight_shape holds {shape}, but the model's layer is {needed}")
    codes = reader(stored)
    # Older releases save these two where they say nothing: zeros, and -1 for an order that was never set.
    if _ZEROS in stored.tensors and stored.tensors.pop(_ZEROS).float().any():
        raise ValueError(f"{stored.name}.{_ZEROS} is not 0, but the configuration says that the weights are symmetric")
    if "weight_g_idx" in stored.tensors and (stored.tensors["weight_g_idx"] == -1).all():
        del stored.tensors["weight_g_idx"]
    return stored.grouped_by("weight_g_idx", codes) if "weight_g_idx" in stored.tensors else codes


def _read_integers(stored: Stored, bits: int, block: Block, symmetric: bool) -> Codes:
    if "weight" in stored.tensors:
        codes = _unsigned(stored.take("weight", (torch.int8,), (stored.outputs, stored.inputs)), bits)
    else:
        words = stored.take("weight_packed", (torch.int32,), (stored.outputs, ceil_div(stored.inputs * bits, 32)))
        codes = fields_of(words, bits, stored.inputs)
    scales = stored.take_grid("weight_scale", *block)
    return Codes(codes, f"int{bits}", scales, block[1], None if symmetric else _zero_points(stored, bits, block))


def _zero_points(stored: Stored, bits: int, block: Block) -> Tensor:
    if _ZEROS in stored.tensors and stored.tensors[_ZEROS].dtype == torch.int32 and block[0] == 1:
        words = stored.take(_ZEROS, (torch.int32,), (ceil_div(stored.outputs * bits, 32), stored.groups(block[1])))
        return fields_of(words.T, bits, stored.outputs).T
    return _unsigned(stored.take_grid(_ZEROS, *block, (torch.int8,)), bits)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + 2 ** (bits - 1)
