"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, as their own libraries and auto-round write them."""

import warnings
from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.checks import FLOATS
from opweld.quantization.checkpoints.matrix import Codes, Reader, Stored, fields_of
from opweld.quantization.checkpoints.refusals import unsupported
from opweld.quantization.checkpoints.settings import Settings

_WORDS = (torch.int32,)
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}


def gptq(settings: Settings) -> Reader:
    settings.choice("method", ("gptq",), "gptq")
    if settings.flag("is_marlin_format"):
        raise unsupported(settings.name("is_marlin_format"), True)
    return _reader(settings, _format(settings, ("checkpoint_format", "format"), ("gptq", "gptq_v2")))


def awq(settings: Settings) -> Reader:
    settings.choice("method", ("awq",), "awq")
    return _reader(settings, _format(settings, ("version", "checkpoint_format", "format"), ("gemm",)))


def auto_round(settings: Settings) -> Reader:
    # Before there was a `packing_format`, `backend` named the packing. With neither, auto-round assumes GPTQ v1.
    in_backend = "packing_format" not in settings and settings.get("backend", str, "").startswith("auto_round")
    packing = settings.choice("backend" if in_backend else "packing_format", _AUTO_ROUND_FORMATS, "auto_round:gptq")
    return _reader(settings, _AUTO_ROUND_FORMATS[packing])


def _format(settings: Settings, keys: tuple[str, ...], supported: tuple[str, ...]) -> str:
    """Libraries differ on which of the keys goes first, so they must agree."""
    formats = {key: settings.choice(key, supported) for key in keys if key in settings}
    if len(set(formats.values())) > 1:
        raise ValueError(", but ".join(f"{settings.name(key)} is {format!r}" for key, format in formats.items()))
    return next(iter(formats.values()), supported[0])


def _reader(settings: Settings, format: str) -> Reader:
    if settings.get("backend", str) == "llm-awq":  # the one backend that has a packing of its own
        raise unsupported(settings.name("backend"), "llm-awq")
    settings.choice("data_type", ("int",), "int")
    bits = settings.choice(settings.first("bits", "w_bit", "wbits"), (4,) if format == "gemm" else (4, 8))
    group = settings.group_size(settings.first("group_size", "q_group_size", "groupsize"))
    symmetric, act_order = settings.flag("sym"), settings.flag("desc_act")
    settings.finish("zero_point")  # `qzeros` is always read
    if format == "gemm":
        return partial(_read_awq, group=group)
    by_gptqmodel = "gptqmodel" in str(settings.get("meta"))
    zeros = partial(_gptq_zeros, bits=bits, is_v1=format == "gptq", symmetric=symmetric, by_gptqmodel=by_gptqmodel)

    def read(stored: Stored) -> Codes:
        groups = stored.groups(group)
        words = stored.take("qweight", _WORDS, (ceil_div(stored.inputs * bits, 32), stored.outputs))
        scales = stored.take("scales", FLOATS, (groups, stored.outputs)).T
        codes = Codes(fields_of(words.T, bits, stored.inputs), f"int{bits}", scales, group, zeros(stored, groups))
        return stored.grouped_by("g_idx", codes) if "g_idx" in stored.tensors or act_order else codes

    return read


def _read_awq(stored: Stored, group: int | None) -> Codes:
    def columns(part: str, rows: int) -> Tensor:
        words = stored.take(part, _WORDS, (rows, ceil_div(stored.outputs, 8)))
        nibbles = fields_of(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
        return nibbles[..., _AWQ_NIBBLES].flatten(1).T[: stored.outputs]

    groups = stored.groups(group)
    codes, zeros = columns("qweight", stored.inputs), columns("qzeros", groups)
    return Codes(codes, "int4", stored.take("scales", FLOATS, (groups, stored.outputs)).T, group, zeros)


def _gptq_zeros(
    stored: Stored, groups: int, bits: int, is_v1: bool, symmetric: bool, by_gptqmodel: bool
) -> Tensor | None:
    """None where they are all the middle code, which the kernels then need not read."""
    words = stored.take("qzeros", _WORDS, (groups, ceil_div(stored.outputs * bits, 32)))
    if is_v1:
        has_wrapped = (fields_of(words, bits, stored.outputs) == 2**bits - 1).any()
        if has_wrapped and not by_gptqmodel:
            warnings.warn(
                "opweld: this GPTQ v1 checkpoint has zero points of 0, which libraries other than GPTQModel store in a"
                " way that damages their neighbours. Check the model's output.",
                stacklevel=1,
            )
        words = words + _ONE_IN_EACH_FIELD[bits]  # to whole words: a zero point of 0 has borrowed from the next
    zeros, middle = fields_of(words, bits, stored.outputs).T, 2 ** (bits - 1)
    if not symmetric:
        return zeros
    if (zeros == (middle + 1 if is_v1 else middle - 1)).all():
        said, actual = ("v1", "v2") if is_v1 else ("v2", "v1")
        raise ValueError(f"{stored.name}.qzeros is stored as in GPTQ {actual}, but the configuration says {said}")
    return None if (zeros == middle).all() else zeros
