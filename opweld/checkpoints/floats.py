"""FP8, NVFP4 and MXFP4 matrices, and the configurations of transformers and ModelOpt that have them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.checkpoints.matrix import E4M3, E8M0, Codes, Reader, Stored, fields_of
from opweld.checkpoints.refusals import check_choice, unsupported
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.checks import FLOATS

NVFP4_GROUP, MXFP4_GROUP = 16, 32

_EXPONENTS = (torch.uint8, E8M0)


def read_fp8(stored: Stored, scale: str, height: int | None, width: int | None) -> Codes:
    codes = stored.take("weight", (E4M3,), (stored.outputs, stored.inputs)).view(torch.uint8)
    scales = stored.take_grid(scale, height, width, (*FLOATS, *_EXPONENTS))
    return Codes(codes, "fp8", scales.view(E8M0) if scales.dtype == torch.uint8 else scales, width)


def read_nvfp4(stored: Stored, weight: str, global_scale: str, divides: bool) -> Codes:
    codes, scales = _fp4_codes(stored, weight), stored.take_grid("weight_scale", 1, NVFP4_GROUP, (E4M3,))
    number = stored.take_grid(global_scale, None, None).double()
    return Codes(codes, "fp4", scales, NVFP4_GROUP, global_scale=1 / number if divides else number)


def read_mxfp4(stored: Stored, weight: str, scale: str) -> Codes:
    codes = _fp4_codes(stored, weight)
    return Codes(codes, "fp4", stored.take_grid(scale, 1, MXFP4_GROUP, _EXPONENTS).view(E8M0), MXFP4_GROUP)


def fp8(config: Mapping[str, Any]) -> Reader:
    check_choice("FP8's fmt", config.get("fmt", "e4m3"), ("e4m3",))
    height, width = block_of(config["weight_block_size"]) if config.get("weight_block_size") else (None, None)

    def read(stored: Stored) -> Codes:
        # Despite the first name, they all multiply.
        scale = next((name for name in ("weight_scale", "scale") if name in stored.tensors), "weight_scale_inv")
        if "weight" in stored.tensors and stored.tensors["weight"].dtype == torch.int8:  # DeepSeek-V4's experts
            return read_mxfp4(stored, "weight", scale)
        return read_fp8(stored, scale, height, width)

    return read


def mxfp4(config: Mapping[str, Any]) -> Reader:
    def read(stored: Stored) -> Codes:
        groups = stored.groups(MXFP4_GROUP)
        blocks = stored.take("blocks", (torch.uint8,), (stored.outputs, groups, MXFP4_GROUP // 2))
        scales = stored.take_grid("scales", 1, MXFP4_GROUP, _EXPONENTS).view(E8M0)
        return Codes(fields_of(blocks, 4, stored.inputs), "fp4", scales, MXFP4_GROUP)

    return read


_MODELOPT_NVFP4 = partial(read_nvfp4, weight="weight", global_scale="weight_scale_2", divides=False)
_MODELOPT_ALGORITHMS: dict[str, Reader] = {
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
    "FP8": partial(read_fp8, scale="weight_scale", height=None, width=None),
    "FP8_PER_CHANNEL_PER_TOKEN": partial(read_fp8, scale="weight_scale", height=1, width=None),
}


def modelopt(config: Mapping[str, Any]) -> Reader:
    config = {**config.get("quantization", {}), **config}  # hf_quant_config.json nests them
    if config.get("quant_algo") != "MIXED_PRECISION":
        return _modelopt_reader(config)
    readers = {name: _modelopt_reader(layer) for name, layer in config.get("quantized_layers", {}).items()}

    def read(stored: Stored) -> Codes:
        for name in (stored.name, stored.module_name):
            while name and name not in readers:  # experts may be listed as one
                name = name.rpartition(".")[0]
            if name:
                return readers[name](stored)
        raise ValueError(f"{stored.name} is quantised, but is not among the configuration's quantized_layers")

    return read


def block_of(setting: Any) -> tuple[int, int]:
    if not (isinstance(setting, list | tuple) and [isinstance(n, int) and n > 0 for n in setting] == [True, True]):
        raise unsupported("the block size", setting)
    return setting[0], setting[1]


def _modelopt_reader(config: Mapping[str, Any]) -> Reader:
    check_choice("ModelOpt's quant_algo", config.get("quant_algo"), _MODELOPT_ALGORITHMS)
    return _MODELOPT_ALGORITHMS[config["quant_algo"]]


def _fp4_codes(stored: Stored, part: str) -> Tensor:
    pairs = stored.take(part, (torch.uint8, torch.int8), (stored.outputs, ceil_div(stored.inputs, 2)))
    return fields_of(pairs, 4, stored.inputs)
