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
    activations: str = "calibrated",
    into: torch.nn.Module | None = None,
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
        activations: "calibrated" rounds the inputs of a W8A8 checkpoint's layers as it says, and multiplies on the
            8-bit tensor cores. It also keeps the scales of an FP8 KV cache, for `accelerate`. "16-bit" leaves all
            activations as they are.
        into: A module of any library, with the architecture of one that opweld quantised. It may be on the meta device,
            and is filled in place. `name` may then also be a safetensors file of a `state_dict()`.

    Returns:
        `into`, or else the model of transformers or diffusers that `config.json` names, in eval mode. Its weights are
        packed for opweld's kernels.

    Raises:
        ValueError: For a checkpoint that it cannot read exactly. The message names the setting or the tensor.
    """
    from opweld.fake_impls.checks import Checks
    from opweld.quantization.checkpoints.files import Files
    from opweld.quantization.checkpoints.loading import load
    from opweld.quantization.checkpoints.modules import load_module

    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    checks = Checks("load_quantized", device)
    checks.dtype("dtype", dtype)
    checks.choice("the kind of device", device.type, ("cpu", "cuda"))
    checks.choice("activations", activations, ("calibrated", "16-bit"))
    if not isinstance(into, torch.nn.Module | None):
        raise TypeError(f"opweld.load_quantized: into is a {type(into).__name__}, but must be a torch.nn.Module")
    files, rounds_inputs = Files(os.fspath(name), revision), activations == "calibrated"
    ignored = [ignore_keys] if isinstance(ignore_keys, str) else list(ignore_keys)
    try:
        if into is None and not files.diffusers_config():
            return load(files, device, dtype, attn_implementation, ignored, rounds_inputs)
        if attn_implementation:
            raise ValueError("attn_implementation is only for a model that transformers builds")
        return load_module(files, into, device, dtype, rounds_inputs)
    except ValueError as error:
        raise ValueError(f"opweld.load_quantized: {name}: {str(error).removeprefix('opweld: ')}") from error
