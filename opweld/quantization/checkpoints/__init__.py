"""Quantised checkpoints, read with no help from their formats' libraries. This file imports without transformers."""

import os
from collections.abc import Collection
from typing import Any

import torch


def load_quantized(
    name: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    *,
    revision: str | None = None,
    attn_implementation: str | None = None,
    ignore_keys: str | Collection[str] = (),
) -> Any:
    """Load a GPTQ, AWQ, AutoRound, compressed-tensors, ModelOpt, FP8 or MXFP4 checkpoint, or one that opweld saved.

    It needs transformers, and none of the formats' libraries. The files are mapped, and repacked on the device one
    matrix at a time, with no rounding. The dense model is never in memory.

    Args:
        name: A folder or a name on the Hugging Face hub, with safetensors in one file or in shards.
        device: One device for the whole model; by default the GPU, if there is one.
        dtype: Of the activations and the dense weights; by default the checkpoint's, or else bfloat16.
        revision: A branch, tag or commit on the hub.
        attn_implementation: As in `from_pretrained`.
        ignore_keys: Keys of the quantisation config that opweld does not know, and that you know to change no weight.

    Returns:
        The transformers model that `config.json` names, in eval mode, with its weights packed for opweld's kernels.

    Raises:
        ValueError: For a checkpoint that it cannot read exactly. The message names the setting or the tensor.
    """
    from opweld.fake_impls.checks import Checks
    from opweld.quantization.checkpoints.files import Files
    from opweld.quantization.checkpoints.loading import load

    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    checks = Checks("load_quantized", device)
    checks.dtype("dtype", dtype)
    checks.choice("the kind of device", device.type, ("cpu", "cuda"))
    ignored = [ignore_keys] if isinstance(ignore_keys, str) else list(ignore_keys)
    try:
        return load(Files(os.fspath(name), revision), device, dtype, attn_implementation, ignored)
    except ValueError as error:
        raise ValueError(f"opweld.load_quantized: {name}: {str(error).removeprefix('opweld: ')}") from error
