"""compressed-tensors, whose configuration has groups of layers that are each quantised in their own way."""

from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.quantization.checkpoints import floats
from opweld.quantization.checkpoints.inputs import rounding_inputs
from opweld.quantization.checkpoints.matrix import Codes, Reader, Stored, fields_of
from opweld.quantization.checkpoints.overrides import compile_pattern
from opweld.quantization.checkpoints.refusals import malformed, unsupported
from opweld.quantization.checkpoints.settings import Block, Settings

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


def compressed_tensors(settings: Settings) -> Reader:
    settings.section("sparsity_config").choice("format", ("dense",), "dense")  # the rest describes dense tensors
    settings.refuse_transforms()
    if nested := settings.section("quantization_config"):  # as the oldest releases have it
        settings = settings.overridden(nested)
    readers: dict[str, Reader] = {}
    for group in settings.sections("config_groups").values():
        targets = group.get("targets", list, [])
        if not all(isinstance(target, str) for target in targets):
            raise malformed(group.name("targets"), targets, "a list of strings")
        if weights := group.section("weights"):
            (group if "format" in group else settings).choice("format", _FORMATS)
            readers |= dict.fromkeys(targets, _with_inputs(_group_reader(weights), group.section("input_activations")))
        group.finish("format")
    settings.finish("format", "global_compression_ratio", "quantization_status", "version")
    patterns = {name: compile_pattern(name[3:], "targets") for name in sorted(readers) if name.startswith("re:")}

    def read(stored: Stored) -> Codes:
        # A name goes before a pattern, and a pattern before a class.
        names = (stored.name, stored.module_name)
        matching = [target for target, pattern in patterns.items() if any(map(pattern.match, names))]
        for target in (*names, *matching, stored.module_class):
            if target in readers:
                return readers[target](stored)
        raise ValueError(f"{stored.name} is quantised, but no config group targets it")

    return read


def _with_inputs(reader: Reader, inputs: Settings) -> Reader:
    """Scales that are computed for each call may be finer than the checkpoint's, so their strategy does not matter."""
    if not inputs:
        return reader
    kind = f"{'fp' if inputs.get('type') == 'float' else 'int'}{inputs.get('num_bits', default=8)}"
    static = inputs.get("dynamic") is not True
    if inputs.get("symmetric") is False:
        kind = f"asymmetric {kind}"
    elif static and inputs.get("strategy") not in (None, "tensor"):
        kind = f"statically grouped {kind}"
    return rounding_inputs(reader, kind, static)


def _group_reader(weights: Settings) -> Reader:
    block = _block(weights)
    reader = _codes_reader(weights, block)
    # The other orders serve calibration alone.
    order = weights.choice("actorder", ("group", "dynamic", "weight", "static", True, False), False)
    weights.finish("block_structure", "dynamic")
    return partial(_read_with_extras, reader=reader, act_order=order in ("group", "dynamic") and block[1] is not None)


def _codes_reader(weights: Settings, block: Block) -> Reader:
    kind, bits = weights.choice("type", ("int", "float"), "int"), weights.choice("num_bits", (4, 8), 8)
    if kind == "int":
        return partial(_read_integers, bits=bits, block=block, symmetric=weights.flag("symmetric", True))
    weights.choice("symmetric", (True,), True)
    if bits == 8:
        return partial(floats.read_fp8, scale="weight_scale", block=block)
    if block == (1, floats.MX_GROUP):
        return partial(floats.read_mxfp4, weight="weight_packed", scale="weight_scale")
    if block != (1, floats.NVFP4_GROUP):
        raise unsupported(f"{weights.name('group_size')}, for FP4,", block[1], (floats.NVFP4_GROUP, floats.MX_GROUP))
    return partial(floats.read_nvfp4, weight="weight_packed", global_scale="weight_global_scale", divides=True)


def _block(weights: Settings) -> Block:
    strategy = weights.choice("strategy", _STRATEGIES, "tensor" if weights.get("group_size") is None else "group")
    if strategy == "block":
        return weights.block("block_structure")
    if strategy == "tensor":
        return None, None
    return 1, None if strategy == "channel" else weights.group_size("group_size")


def _read_with_extras(stored: Stored, reader: Reader, act_order: bool) -> Codes:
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
        return codes
    return stored.grouped_by("weight_g_idx", codes) if "weight_g_idx" in stored.tensors or act_order else codes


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
