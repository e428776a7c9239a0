"""A speech model's `generate()`."""

from typing import Any

import torch

from opweld.benchmarks.harness.networks import Kind
from opweld.benchmarks.harness.tasks.inference import Generate


class Transcribe(Generate):
    """One window of audio through Whisper's own `generate`, to about as many tokens as 30 seconds of speech have."""

    default_tokens = 1500
    kinds = (Kind.SPEECH,)
    new_tokens = 128
    # As many as the published models suppress. The length of the list decides how transformers applies it.
    suppressed = 88

    @classmethod
    def length(cls, model: Any, requested: int | None, calls: int) -> int:
        tokens = model.config.max_source_positions
        if requested not in (None, tokens):
            raise ValueError(f"this model cuts its audio into {tokens} tokens, and not {requested}")
        return tokens

    def _last_logits(self, sequences: torch.Tensor) -> torch.Tensor:
        return self.model(self.arguments["input_features"], decoder_input_ids=sequences).logits[:, -1]

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        model, config = self.model, self.model.config
        features = torch.randn(batch, config.num_mel_bins, 2 * tokens, device=model.device, dtype=model.dtype)
        return {
            "input_features": features,
            "max_new_tokens": self.new_tokens,
            "suppress_tokens": [*range(1, self.suppressed), config.eos_token_id],
            # Random weights make random timestamps, on which Whisper would decode parts of the window again.
            "force_unique_generate_call": True,
        }
