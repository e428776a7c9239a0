"""Tiny versions of diffusers' denoisers."""

from typing import Any

import torch

_CHANNELS, _SIDE, _FRAMES, _WORDS, _TEXT, _POOLED = 4, 8, 2, 7, 32, 16
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 16, "in_channels": _CHANNELS, "num_layers": 2}
_PATCHES = _HEADS | {"sample_size": _SIDE, "patch_size": 2, "out_channels": _CHANNELS}
_JOINT = {"joint_attention_dim": _TEXT, "pooled_projection_dim": _POOLED}

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dit": ("DiTTransformer2DModel", _PATCHES | {"num_embeds_ada_norm": 10}),
    "flux": ("FluxTransformer2DModel", _HEADS | _JOINT | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)}),
    "pixart": ("PixArtTransformer2DModel", _PATCHES | {"cross_attention_dim": 64, "caption_channels": _TEXT}),
    "sd3": ("SD3Transformer2DModel", _PATCHES | _JOINT | {"caption_projection_dim": 64, "qk_norm": "rms_norm"}),
    "unet": (
        "UNet2DConditionModel",
        {
            "block_out_channels": (32, 64),
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "layers_per_block": 1,
            "norm_num_groups": 8,
            "attention_head_dim": 2,
            "cross_attention_dim": _TEXT,
        },
    ),
    "wan": ("WanTransformer3DModel", _HEADS | {"text_dim": _TEXT, "freq_dim": 32, "ffn_dim": 96, "out_channels": 4}),
}
"""A class of diffusers, and the settings that shrink it."""


def build(name: str, attention: str) -> Any:
    """None for any attention but SDPA, which is what each of these comes with."""
    import diffusers

    kind, settings = MODELS[name]
    return getattr(diffusers, kind)(**settings) if attention == "sdpa" else None


def inputs_for(name: str, batch: int) -> dict[str, Any]:
    """Where the model takes a mask for the prompt, the last one is padded."""
    image = torch.randn(batch, _CHANNELS, _SIDE, _SIDE)
    step = {"timestep": torch.arange(batch) + 3, "return_dict": False}
    prompt = {"encoder_hidden_states": torch.randn(batch, _WORDS, _TEXT)}
    shown = torch.ones(batch, _WORDS)
    shown[-1, -2:] = 0
    padded, pooled = prompt | {"encoder_attention_mask": shown}, {"pooled_projections": torch.randn(batch, _POOLED)}
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(_SIDE))] * 2)
    tokens = {"hidden_states": image.flatten(2).mT.contiguous(), "img_ids": places, "txt_ids": torch.zeros(_WORDS, 3)}
    calls: dict[str, dict[str, Any]] = {
        "dit": {"hidden_states": image, "class_labels": torch.arange(batch)},
        "flux": {**tokens, **prompt, **pooled},
        "pixart": {"hidden_states": image, **padded, "added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
        "sd3": {"hidden_states": image, **prompt, **pooled},
        "unet": {"sample": image, **padded},
        "wan": {"hidden_states": torch.randn(batch, _CHANNELS, _FRAMES, _SIDE, _SIDE), **prompt},
    }
    return calls[name] | step
