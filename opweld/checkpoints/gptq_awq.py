"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, as their own libraries and auto-round write them."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.checkpoints.matrix import Codes, Reader, Stored, fields_of, group_size_of
from opweld.checkpoints.refusals import check_choice, unsupported
from opweld.custom_ops.runtime.launch import ceil_div
from opweld.fake_impls.checks import FLOATS

Settings = Mapping[str, Any]

_WORDS = (torch.int32,)
_OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
# The nibble of an AWQ word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "gemm",
}


def gptq(config: Settings) -> Reader:
    format = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    check_choice("GPTQ's checkpoint_format", format or "gptq", ("gptq", "gptq_v2"))
    return _reader(config, format or "gptq", config.get("dynamic") or {})


def awq(config: Settings) -> Reader:
    format = config.get("version") or config.get("checkpoint_format") or config.get("format") or "gemm"
    check_choice("AWQ's version", str(format).lower(), ("gemm",))
    if config.get("backend") == "llm-awq":
        raise unsupported("AWQ's backend", "llm-awq")
    return _reader(config, "gemm", config.get("dynamic") or {})


def auto_round(config: Settings) -> Reader:
    check_choice("auto-round's packing_format", config.get("packing_format"), _AUTO_ROUND_FORMATS)
    check_choice("auto-round's data_type", config.get("data_type", "int"), ("int",))
    # Its keys are names or patterns, where GPTQ's are always patterns.
    overrides = {f".*(?:{name})(?:$|\\.)": settings for name, settings in (config.get("extra_config") or {}).items()}
    return _reader(config, _AUTO_ROUND_FORMATS[config["packing_format"]], overrides)


def _reader(config: Settings, format: str, overrides: Mapping[str, Settings]) -> Reader:
    config = {_OLDER_KEYS.get(key, key): value for key, value in config.items()}
    for key in ("rotation", "rotation_config", "transform_config"):
        if config.get(key):
            raise unsupported(key, config[key])
    supported_bits = (4,) if format == "gemm" else (4, 8)
    check_choice("bits", config.get("bits"), supported_bits)

    def read(stored: Stored) -> Codes:
        own = (each for pattern, each in overrides.items() if re.match(pattern.removeprefix("+:"), stored.name))
        settings = {**config, **next(own, {})}
        check_choice(f"bits of {stored.name}", settings["bits"], supported_bits)
        group = group_size_of(settings.get("group_size"))
        return _read_awq(stored, group) if format == "gemm" else _read_gptq(stored, group, settings, format == "gptq")

    return read


def _read_awq(stored: Stored, group: int | None) -> Codes:
    def columns(part: str, rows: int) -> Tensor:
        words = stored.take(part, _WORDS, (rows, ceil_div(stored.outputs, 8)))
        nibbles = fields_of(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
        return nibbles[..., _AWQ_NIBBLES].flatten(1).T[: stored.outputs]

    groups = stored.groups(group)
    codes, zeros = columns("qweight", stored.inputs), columns("qzeros", groups)
    return Codes(codes, "int4", stored.take("scales", FLOATS, (groups, stored.outputs)).T, group, zeros)


def _read_gptq(stored: Stored, group: int | None, settings: Settings, is_v1: bool) -> Codes:
    bits, groups = settings["bits"], stored.groups(group)
    words = stored.take("qweight", _WORDS, (ceil_div(stored.inputs * bits, 32), stored.outputs))
    scales = stored.take("scales", FLOATS, (groups, stored.outputs)).T
    zeros = _gptq_zeros(stored, groups, settings, is_v1)
    codes = Codes(fields_of(words.T, bits, stored.inputs), f"int{bits}", scales, group, zeros)
    return stored.grouped_by("g_idx", codes) if "g_idx" in stored.tensors or settings.get("desc_act") else codes


def _gptq_zeros(stored: Stored, groups: int, settings: Settings, is_v1: bool) -> Tensor | None:
    """None where they are all the middle code, which the kernels then need not read."""
    bits = settings["bits"]
    words = stored.take("qzeros", _WORDS, (groups, ceil_div(stored.outputs * bits, 32)))
    if is_v1:
        has_wrapped = (fields_of(words, bits, stored.outputs) == 2**bits - 1).any()
        if has_wrapped and "gptqmodel" not in str(settings.get("meta")):
            warnings.warn(
                "opweld: this GPTQ v1 checkpoint has zero points of 0, which libraries other than GPTQModel store in a"
                " way that damages their neighbours. Check the model's output.",
                stacklevel=1,
            )
        words = words + _ONE_IN_EACH_FIELD[bits]  # to whole words: a zero point of 0 has borrowed from the next
    zeros, middle = fields_of(words, bits, stored.outputs).T, 2 ** (bits - 1)
    if not settings.get("sym"):
        return zeros
    if (zeros == (middle + 1 if is_v1 else middle - 1)).all():
        said, actual = ("v1", "v2") if is_v1 else ("v2", "v1")
        raise ValueError(f"{stored.name}.qzeros is stored as in GPTQ {actual}, but the configuration says {said}")
    return None if (zeros == middle).all() else zeros
