"""NVIDIA's ModelOpt, whose `quant_algo` names a format for the model or for each layer."""

from functools import partial

from opweld.quantization.checkpoints.floats import MX_GROUP, read_fp8, read_nvfp4
from opweld.quantization.checkpoints.inputs import rounding_inputs
from opweld.quantization.checkpoints.matrix import Codes, Reader, Stored
from opweld.quantization.checkpoints.settings import Settings

_NVFP4 = partial(read_nvfp4, weight="weight", global_scale="weight_scale_2", divides=False)
_ALGORITHMS: dict[str, Reader] = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": rounding_inputs(partial(read_fp8, scale="weight_scale", block=(None, None)), "fp8", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": rounding_inputs(partial(read_fp8, scale="weight_scale", block=(1, None)), "fp8"),
    "MXFP8": partial(read_fp8, scale="weight_scale", block=(1, MX_GROUP)),
}
_MIXED = "MIXED_PRECISION"


def modelopt(settings: Settings) -> Reader:
    settings = settings.section("quantization").overridden(settings)  # hf_quant_config.json nests them
    for group in settings.sections("config_groups").values():  # `quant_algo` again, in compressed-tensors' words
        weights = group.section("weights")
        weights.choice("symmetric", (True,), True)
        weights.finish("dynamic", "group_size", "num_bits", "strategy", "type")
        group.finish("targets")
    layers = settings.sections("quantized_layers")
    if (algorithm := _algorithm(settings, _MIXED)) != _MIXED:
        return _ALGORITHMS[algorithm]
    readers = {name: _ALGORITHMS[_algorithm(layer)] for name, layer in layers.items()}

    def read(stored: Stored) -> Codes:
        for name in (stored.name, stored.module_name):
            while name and name not in readers:  # experts may be listed as one
                name = name.rpartition(".")[0]
            if name:
                return readers[name](stored)
        raise ValueError(f"{stored.name} is quantised, but is not among the configuration's quantized_layers")

    return read


def _algorithm(settings: Settings, *others: str) -> str:
    algorithm = settings.choice("quant_algo", (*_ALGORITHMS, *others))
    for key in ("has_zero_point", "pre_quant_scale"):
        settings.choice(key, (False,), False)
    settings.finish("quantization", "group_size")  # the scales' shape must fit the format's own group
    return algorithm
