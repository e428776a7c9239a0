"""Tiny versions of timm's architectures."""

from typing import Any

import torch

_PIXELS = 32
_VIT = {"img_size": _PIXELS, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 4}
_SWIN = {"img_size": _PIXELS, "embed_dim": 32, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4}

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "beit": ("beit_base_patch16_224", _VIT),
    "convnext": ("convnext_tiny", {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)}),
    "deit": ("deit_base_distilled_patch16_224", _VIT),
    "eva02": ("eva02_base_patch14_224", _VIT),
    "siglip": ("vit_base_patch16_siglip_224", _VIT),
    "swin": ("swin_tiny_patch4_window7_224", _SWIN),
    "vit": ("vit_base_patch16_224", _VIT),
}
"""A model of timm's registry, and the settings that shrink it."""


def build(name: str, attention: str) -> Any:
    """None if the model has no such attention."""
    import timm

    registered, settings = MODELS[name]
    model = timm.create_model(registered, num_classes=0, **settings)
    attending = [module for module in model.modules() if hasattr(module, "fused_attn")]
    for module in attending:
        module.fused_attn = attention == "sdpa"  # type: ignore[assignment]
    return model if attending or attention == "eager" else None


def inputs_for(name: str, batch: int) -> dict[str, Any]:
    return {"x": torch.randn(batch, 3, _PIXELS, _PIXELS)}
