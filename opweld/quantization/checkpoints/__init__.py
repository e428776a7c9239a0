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
    """The transformers model in a quantised checkpoint, in eval mode, with its weights packed for opweld's kernels.

    name: a folder, or a name on the Hugging Face hub, where `revision` chooses a branch, tag or commit.
    device: by default the GPU, if there is one.
    dtype: of the activations and of the weights that are not quantised; by default the checkpoint's.
    ignore_keys: keys of the quantisation config that opweld does not know, and that you know to change no weight.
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
