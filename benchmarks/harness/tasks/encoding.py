"""One pass of an encoder, a vision model or a diffusion model."""

import math
from typing import Any

import torch

from opweld.benchmarks.harness.networks import Kind
from opweld.benchmarks.harness.tasks.base import Task
from opweld.hf.models import prefill_arguments, random_tokens


class Encode(Task):
    """The hidden states of a padded batch, whose lengths are spread evenly from a fiftieth of the width to all."""

    group = "Encoders and vision"
    default_tokens = 512
    default_batch = 64
    kinds = (Kind.ENCODER,)
    needs_mask = True

    def result(self, output: torch.Tensor) -> torch.Tensor:
        """Nobody reads the padded positions, and `opweld.accelerate` does not compute them."""
        return super().result(output[self.arguments["attention_mask"].bool()])

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        lengths = torch.linspace(tokens, tokens / 50, batch).ceil()[torch.randperm(batch)]
        mask = (torch.arange(tokens) < lengths[:, None]).to(self.model.device, torch.int64)
        return prefill_arguments(self.model, random_tokens(self.model, batch, tokens)) | {"attention_mask": mask}


class Images(Task):
    """The hidden states of a batch of images."""

    group = Encode.group
    default_tokens = 197
    default_batch = 128
    kinds = (Kind.VISION,)

    @classmethod
    def length(cls, model: Any, requested: int | None, calls: int) -> int:
        tokens = (model.config.image_size // model.config.patch_size) ** 2 + 1
        if requested not in (None, tokens):
            raise ValueError(f"this model cuts an image into {tokens} tokens, and not {requested}")
        return tokens

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        config = self.model.config
        return {"pixel_values": _noise(self.model, batch, config.num_channels, config.image_size, config.image_size)}


class Denoise(Task):
    """One step of a diffusion transformer, on so many patches of a latent and a prompt's embeddings."""

    group = "Diffusion"
    default_tokens = 4096
    kinds = (Kind.DIFFUSION,)
    package = "diffusers"
    text_tokens = 512
    # The patches in a frame of 480 by 832 pixels.
    _FRAME = (30, 52)

    @classmethod
    def length(cls, model: Any, requested: int | None, calls: int) -> int:
        tokens = requested or cls.default_tokens
        if cls._makes_video(model) and cls._clip(tokens)[0] > model.config.rope_max_seq_len:
            raise ValueError(f"{tokens} tokens make no video: give a multiple of a frame's {math.prod(cls._FRAME)}")
        return tokens

    @classmethod
    def working_bytes(cls, model: Any, batch: int, tokens: int, is_compiled: bool) -> int:
        width = model.config.num_attention_heads * model.config.attention_head_dim
        return batch * tokens * width * (40 if is_compiled else 80)

    @staticmethod
    def _makes_video(model: Any) -> bool:
        return not isinstance(model.config.patch_size, int)

    @classmethod
    def _clip(cls, tokens: int) -> tuple[int, int, int]:
        """Frames, rows and columns of patches."""
        rows = math.gcd(tokens, cls._FRAME[0])
        columns = math.gcd(tokens // rows, cls._FRAME[1])
        return tokens // (rows * columns), rows, columns

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        make = self._video if self._makes_video(self.model) else self._image
        return make(self.model, batch, tokens) | {"return_dict": False}

    def _image(self, model: Any, batch: int, tokens: int) -> dict[str, Any]:
        """As Flux's pipeline calls it."""
        patches, side = torch.arange(tokens, device=model.device), math.isqrt(tokens)
        return {
            "hidden_states": _noise(model, batch, tokens, model.config.in_channels),
            "encoder_hidden_states": _noise(model, batch, self.text_tokens, model.config.joint_attention_dim),
            "pooled_projections": _noise(model, batch, model.config.pooled_projection_dim),
            "timestep": torch.full((batch,), 0.5, device=model.device, dtype=model.dtype),
            "img_ids": torch.stack([0 * patches, patches // side, patches % side], dim=1).to(model.dtype),
            "txt_ids": torch.zeros(self.text_tokens, 3, device=model.device, dtype=model.dtype),
        }

    def _video(self, model: Any, batch: int, tokens: int) -> dict[str, Any]:
        """As Wan's pipeline calls it."""
        latent = [patches * size for patches, size in zip(self._clip(tokens), model.config.patch_size, strict=True)]
        return {
            "hidden_states": _noise(model, batch, model.config.in_channels, *latent),
            "encoder_hidden_states": _noise(model, batch, self.text_tokens, model.config.text_dim),
            "timestep": torch.full((batch,), 500, device=model.device),
        }


def _noise(model: Any, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=model.device, dtype=model.dtype)


class DenoiseInFP8(Denoise):
    weights = "fp8"
