"""What each format of the KV cache and of the weights saves, and what it costs in a model's predictions."""

import copy
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.reporting.table import markdown_table
from opweld.fake_impls.kv_cache import FORMATS as CACHE_FORMATS
from opweld.hf.cache import StepCache
from opweld.hf.interfaces import attention
from opweld.hf.models import load_text_generator, prompt_length
from opweld.quantization.quantize import quantize
from opweld.quantized_modules import PackedWeight

WEIGHT_FORMATS = ("dense", "int4", "int8", "fp8", "fp8-block128", "nvfp4", "mxfp4")
WITH_ACTIVATIONS = ("int8", "fp8", "fp8-block128")


@dataclass
class Quality:
    format: str
    sizes: dict[str, str] = field(default_factory=dict)
    """The table's cells, by heading."""
    losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    """Kullback-Leibler, of its predictions from the exact ones, in nats per token."""

    def add(self, window: Tensor, predicted: Tensor, exact: Tensor) -> None:
        self.losses.append(F.nll_loss(predicted, window[1:]).item())
        self.divergences.append(F.kl_div(predicted, exact, reduction="batchmean", log_target=True).item())


def load_with_text(name: str, text: Path, length: int) -> tuple[Any, Tensor]:
    """A model, and the whole windows of `length` tokens in a text, which do not overlap."""
    if length < 2:
        raise ValueError("a window needs 2 tokens or more")
    content = text.read_text("utf-8")
    model, tokenizer = load_text_generator(name)
    tokens = tokenizer(content, verbose=False).input_ids
    if len(tokens) < prompt_length(model.config, length, length):
        raise ValueError(f"the text has {len(tokens)} tokens, fewer than one window of {length}")
    return model, torch.tensor(tokens, device=model.device).unfold(0, length, length)


def measure_caches(model: Any, windows: Tensor) -> list[Quality]:
    """Each window is one prefill. It reads every key and value back from the cache, as decoding does."""
    model.set_attn_implementation(attention.NAME)
    qualities = [Quality(format) for format in CACHE_FORMATS]
    for window in windows:
        exact = None
        for quality in qualities:
            cache: Any = StepCache(model.config, len(window), quality.format)
            predicted = _predict(model, window, past_key_values=cache)
            exact = predicted if exact is None else exact
            quality.add(window, predicted, exact)
            size = sum(_stored_bytes(x[0, :, 0]) for layer in cache.layers for x in layer.tensors)
            quality.sizes = {"Bytes per token": f"{size:,}"}
    return qualities


def measure_weights(model: Any, windows: Tensor) -> list[Quality]:
    if _packed_layers(model):
        raise ValueError("this rounds a dense model to each format, and the model is quantised already")
    ways: dict[str, Callable[[Any], Any]] = {each: partial(quantize, format=each) for each in WEIGHT_FORMATS}
    ways |= {f"{each}, W8A8": partial(quantize, format=each, activations=each) for each in WITH_ACTIVATIONS}
    if importlib.util.find_spec("torchao"):
        ways["torchao's FP8, W8A8"] = _rounded_by_torchao
    return [_measure_rounded(model, name, way, windows) for name, way in ways.items()]


def _rounded_by_torchao(model: Any) -> Any:
    """Its own rounding by row, of weights and inputs. The product is a dense one, since torchao's needs a GPU."""
    from torchao.quantization import Float8Tensor, PerRow

    def rounded(x: Tensor) -> Tensor:
        return Float8Tensor.from_hp(x, granularity=PerRow()).dequantize(x.dtype)

    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer is not model.get_output_embeddings():
            layer.weight = torch.nn.Parameter(rounded(layer.weight.detach()))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def _measure_rounded(dense: Any, format: str, way: Callable[[Any], Any], windows: Tensor) -> Quality:
    """The dense predictions are made anew for each format: kept, they would take 0.4 GB a window or more."""
    shared = {id(parameter): parameter for parameter in dense.parameters()}
    model = dense if format == "dense" else way(copy.deepcopy(dense, shared))
    sizes = _sizes(model)
    quality = Quality(format, sizes if model is dense or _packed_layers(model) else dict.fromkeys(sizes, ""))
    for window in windows:
        exact = _predict(dense, window, use_cache=False)
        quality.add(window, exact if model is dense else _predict(model, window, use_cache=False), exact)
    return quality


def _sizes(model: Any) -> dict[str, str]:
    packed = [layer.quantized for layer in _packed_layers(model)]
    weights = sum(math.prod(weight.shape) for weight in packed)
    bits = 8 * sum(weight.data.nbytes for weight in packed) / weights if packed else 16
    return {"Weights, MiB": f"{sum(map(_stored_bytes, model.parameters())) / 2**20:,.2f}", "Bits": f"{bits:.2f}"}


def _packed_layers(model: Any) -> list[PackedWeight]:
    return [layer for layer in model.modules() if isinstance(layer, PackedWeight)]


@torch.no_grad()
def _predict(model: Any, window: Tensor, **arguments: Any) -> Tensor:
    """Log-probabilities for each token after the first."""
    return model(window[None], **arguments).logits[0, :-1].float().log_softmax(-1)


def _stored_bytes(tensor: Tensor) -> int:
    """A float32 model stands in for a 16-bit one."""
    return tensor.numel() * min(tensor.element_size(), 2)


def format_qualities(qualities: Sequence[Quality]) -> str:
    """The first is the exact one."""
    lines = [
        [
            each.format,
            *each.sizes.values(),
            f"{math.exp(fmean(each.losses)):.3f}",
            f"{math.expm1(fmean(each.losses) - fmean(qualities[0].losses)):+.2%}",
            f"{fmean(each.divergences):.1e}",
        ]
        for each in qualities
    ]
    return markdown_table(["Format", *qualities[0].sizes, "Perplexity", "Change", "KL divergence"], lines)
