"""A vision-language model's time to the first token."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from opweld.benchmarks.harness.networks import Kind
from opweld.benchmarks.harness.tasks.base import Forward, Task
from opweld.benchmarks.harness.tasks.encoding import Encode
from opweld.benchmarks.harness.tasks.inference import LastScores
from opweld.hf import accelerate


class FirstToken(Task):
    """A `generate()` of one token. The prompt has `batch` images of `tokens` each, as Qwen's processors give them."""

    group = Encode.group
    default_tokens = 1024
    default_batch = 2
    kinds = (Kind.VISION_LANGUAGE,)
    words = 32
    """Before each image, and after the last."""

    @property
    def forward(self) -> Forward:
        return self.model.generate

    def compile(self, backend: str | None, options: Mapping[str, Any]) -> Forward:
        """transformers never compiles a prompt, so a baseline gets its tower and its decoder compiled in place."""
        if backend == "opweld":
            return accelerate(self.model, options=options).generate
        if backend is not None:
            compile = partial(torch.compile, backend=backend, options=dict(options))
            tower, decoder = self.model.get_encoder("image"), self.model.get_decoder()
            tower.forward, compiled = compile(tower.forward), compile(decoder.forward)
            # Nothing is padded. Traced, a mask of ones would still become a dense one.
            decoder.forward = lambda **inputs: compiled(**inputs | {"attention_mask": None})
        return self.model.generate

    def step(self, forward: Forward) -> torch.Tensor:
        self._generate = partial(forward, **self.arguments)
        return self._generate()

    def result(self, output: torch.Tensor) -> torch.Tensor:
        """The logits come from a call of their own, since the processor that keeps them could slow the timed ones."""
        self._generate(logits_processor=[last := LastScores()])
        return super().result(last.scores)

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        config, device = self.model.config, self.model.device
        tower = config.vision_config
        rows = max(each for each in range(1, math.isqrt(tokens) + 1) if tokens % each == 0)
        grid = (1, rows * tower.spatial_merge_size, tokens // rows * tower.spatial_merge_size)
        places = torch.arange(batch * (self.words + tokens) + self.words, device=device)[None]
        is_image = places % (self.words + tokens) >= self.words
        words = torch.randint_like(places, min(config.vision_start_token_id, config.image_token_id))
        channels = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
        return {
            "input_ids": torch.where(is_image, config.image_token_id, words),
            "attention_mask": torch.ones_like(places),
            "mm_token_type_ids": is_image.long(),
            "pixel_values": torch.randn(batch * math.prod(grid), channels, device=device, dtype=self.model.dtype),
            "image_grid_thw": torch.tensor([grid] * batch, device=device),
            # Without one, transformers 5.17 builds a default model config in each call, which takes about 10 ms.
            "generation_config": GenerationConfig(max_new_tokens=1, do_sample=False),
        }
