"""opweld inside transformers. What `import opweld` reaches here imports without it; the rest needs it."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from opweld.custom_ops.runtime.features import Feature

Model = TypeVar("Model")

log = logging.getLogger("opweld")

_STAND_INS = ("_opweld_loss", "_opweld_batching", "_opweld_generation", "_opweld_encoder")


def accelerate(
    model: Model, cache: str | None = None, options: Mapping[str, Any] | None = None, *, loss_only: bool = False
) -> Model:
    """Speed up a transformers model in place: `generate()`, a decoder's training, or an encoder's calls. Returns it.

    A decoder's prefill and decode steps run fused. The first call compiles, and decode steps are then replayed from one
    CUDA graph. The loop stays transformers' own, so sampling, beam search, left padding, streamers and stopping
    criteria work as before. `generate_batch`, `init_continuous_batching` and its context manager run on opweld's
    engine.

    In training, its layers and its loss are compiled, under `Trainer`, TRL or a loop of your own, with or without PEFT.
    So are its calls in between, to evaluate. Otherwise calling the model itself is unchanged.

    An encoder-decoder's `generate()` runs the encoder compiled, computes the cross-attention's keys and values once,
    and then decodes likewise. Its training is unchanged.

    An encoder's layers are compiled, and skip the padded tokens. Real positions are eager's. At padded ones, hidden
    states and logits are zero. A model or a call that cannot skip them is compiled whole, and logs why.

    Args:
        model: A decoder or an encoder-decoder that transformers can compile with a static cache, a text encoder such as
            BERT with or without a head, or a module that wraps one, such as PEFT's or a `SentenceTransformer`. It is
            changed in place, until `restore`. Each layer of a decoder must be full or sliding-window attention, a gated
            delta net or Mamba-2, and the attention "sdpa", "eager" or "opweld". DeepSeek-V4 and models with an indexer
            are taken too.
        cache: The KV cache's format: "16-bit", "int8-group64", "fp8" or "rk8v4". By default it is "16-bit", or
            "fp8-static" if `load_quantized` found calibrated scales for it. A quantised one needs causal attention
            through transformers' attention interface, with heads of 64, 128 or 256, and sets
            `attn_implementation="opweld"`. DeepSeek-V4, models with an indexer and encoder-decoders take only "16-bit".
        options: Those of `torch.compile(backend="opweld")`. `{"triton.cudagraphs": False}` decodes without a CUDA
            graph.
        loss_only: A call that passes `labels=` by keyword and needs a gradient leaves `logits` out of its output, which
            saves their memory.

    Raises:
        ValueError: For any other model, or for one with an encoder and `cache` or `loss_only`. It is left as it was.
    """
    from opweld.hf.generation import Generation, default_format

    decoder = _decoder_in(model)
    if not _generating(decoder):
        _accelerate_encoders(decoder, cache or "16-bit", options or {}, loss_only)
        return model
    if decoder.config.is_encoder_decoder:
        _accelerate_encoder_decoder(decoder, cache or "16-bit", options or {}, loss_only)
        return model
    cache = default_format(decoder) if cache is None else cache
    generation = Generation(decoder, cache, options or {})
    generation.try_the_cache()
    if (earlier := vars(decoder).get("_opweld_generation")) and generation.implementation:
        generation.implementation, earlier.implementation = earlier.implementation or generation.implementation, None
    _uninstall(decoder)
    generation.install()
    with Feature("continuous batching", "it is left to transformers' own engine").attempt():
        from opweld.hf.batching import Batching

        Batching(decoder, cache, options or {}).install()
    with Feature("the stand-ins for training", "a model's own calls are left as they are").attempt():
        from opweld.hf.loss import Training

        Training(decoder, options or {}, loss_only).install()
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and free the cache that the model kept for its next call. Returns the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"opweld.restore needs a module, got {type(model).__name__}")
    if not [module for module in model.modules() if _uninstall(module)]:
        log.warning("opweld.restore: this %s is not accelerated, and stays as it is", type(model).__name__)
    return model


def _accelerate_encoder_decoder(model: nn.Module, cache: str, options: Mapping[str, Any], loss_only: bool) -> None:
    from opweld.hf.generation.encoder_decoder import EncoderDecoderGeneration

    if loss_only:
        raise ValueError(
            f"opweld.accelerate: {type(model).__name__} has an encoder, and loss_only=True is for decoders"
        )
    generation = EncoderDecoderGeneration(model, cache, options)
    generation.try_the_cache()
    _uninstall(model)
    generation.install()


def _accelerate_encoders(model: nn.Module, cache: str, options: Mapping[str, Any], loss_only: bool) -> None:
    from opweld.hf.encoder import Encoder
    from opweld.hf.encoder.finding import encoders_in, reader_of_padding

    subject, encoders = f"opweld.accelerate: {type(model).__name__}", encoders_in(model)
    if not encoders:
        raise ValueError(f"{subject} is not a model with generate(), nor a text encoder")
    if cache != "16-bit":
        raise ValueError(f"{subject} is an encoder and has no KV cache, so it cannot take cache={cache!r}")
    if loss_only:
        raise ValueError(f"{subject} is an encoder, and loss_only=True is for decoders")
    if reader := reader_of_padding(model):
        raise ValueError(
            f"{subject} has {reader}, which may read the padded positions that would become zero. If it does not,"
            ' accelerate the encoder within it. Otherwise use torch.compile(backend="opweld")'
        )
    for stand_in in [Encoder(encoder, options) for encoder in encoders]:
        for module in stand_in.model.modules():
            _uninstall(module)
        stand_in.install()


def _uninstall(module: nn.Module) -> bool:
    installed = [vars(module)[name] for name in _STAND_INS if name in vars(module)]
    for stand_in in installed:
        stand_in.uninstall()
    return bool(installed)


def _decoder_in(model: Any) -> Any:
    """A wrapper passes `generate()` on to the model within it, whose methods are the ones to stand in for."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"opweld.accelerate needs a transformers model, got {type(model).__name__}")
    found = _generating(model)
    if len(found) > 1:
        raise ValueError(f"opweld.accelerate: {type(model).__name__} holds {len(found)} models: accelerate each one")
    return found.pop() if found else model


def _generating(module: nn.Module) -> set[nn.Module]:
    from transformers import GenerationMixin

    return {module} if isinstance(module, GenerationMixin) else set().union(*map(_generating, module.children()))
