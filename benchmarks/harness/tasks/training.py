"""Training steps, whole or with LoRA."""

import copy
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from opweld.benchmarks.harness.tasks.base import Forward, Task
from opweld.hf.models import random_tokens


class Train(Task):
    """The loss and its gradients, without an optimiser."""

    group = "Training"
    default_tokens = 2048
    calls_per_round = 3
    trains = True
    # Comparing whole gradients would need memory for a second set.
    _COMPARED_PER_PARAMETER = 2**16

    def step(self, forward: Forward) -> torch.Tensor:
        self.model.zero_grad()
        loss = self._loss(forward)
        loss.backward()
        return loss.detach()

    def result(self, output: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        samples = []
        for parameter in (each for each in self.model.parameters() if each.requires_grad):
            count = min(parameter.numel(), self._COMPARED_PER_PARAMETER)
            places = torch.randint(parameter.numel(), (count,), generator=generator).to(parameter.device)
            samples.append(parameter.new_zeros(count) if parameter.grad is None else parameter.grad.take(places))
        return super().result(torch.cat(samples))

    @classmethod
    def eager_result(cls, model: Any, batch: int, tokens: int, calls: int) -> torch.Tensor | None:
        """With gradient checkpointing, or it would need twice a compiler's memory. That leaves hooks, hence a twin."""
        twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
        if twin.supports_gradient_checkpointing:
            twin.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        result = super().eager_result(twin, batch, tokens, calls)
        twin.zero_grad()
        return result

    @classmethod
    def working_bytes(cls, model: Any, batch: int, tokens: int, is_compiled: bool) -> int:
        layers = model.config.get_text_config().num_hidden_layers
        activations = layers * super().working_bytes(model, batch, tokens, is_compiled)
        # Activations are freed as gradients are made.
        return max(activations, cls._gradient_bytes(model)) + cls._logit_bytes(model, batch * tokens, is_compiled)

    @classmethod
    def checking_bytes(cls, model: Any, batch: int, tokens: int) -> int:
        if not model.supports_gradient_checkpointing:
            return super().checking_bytes(model, batch, tokens)
        layer = super().working_bytes(model, batch, tokens, is_compiled=False)
        return layer + max(cls._gradient_bytes(model), cls._logit_bytes(model, batch * tokens, is_compiled=False))

    @staticmethod
    def _logit_bytes(model: Any, tokens: int, is_compiled: bool) -> int:
        """Eager's loss holds the logits in 16 bits, and three times in 32."""
        return tokens * model.config.get_text_config().vocab_size * (7 if is_compiled else 14)

    @classmethod
    def _gradient_bytes(cls, model: Any) -> int:
        return sum(parameter.nbytes for parameter in model.parameters())

    def _loss(self, forward: Forward) -> torch.Tensor:
        return forward(**self.arguments).loss

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        input_ids = random_tokens(self.model, batch, tokens)
        return {"input_ids": input_ids, "labels": input_ids, "use_cache": False}


class TrainInFP8(Train):
    precision = "fp8"


class Loss(Train):
    """As `Train`, with the logits left out of what is compiled."""

    @property
    def forward(self) -> Forward:
        return lambda **arguments: CausalLMOutput(loss=self.model(**arguments).loss)


class Lora(Train):
    """As `Train`, for peft's adapters on every linear layer. It keeps them in float32."""

    default_tokens = 4096
    package = "peft"
    rank = 16

    @classmethod
    def adapt(cls, model: Any) -> Any:
        import peft

        # With B at zero, as training starts, A would have no gradient to compare.
        settings = peft.LoraConfig(r=cls.rank, target_modules="all-linear", init_lora_weights=False)
        with model.device:
            return peft.get_peft_model(model, settings)

    @classmethod
    def _gradient_bytes(cls, model: Any) -> int:
        return 0


class LoraUnderAutocast(Lora):
    def _loss(self, forward: Forward) -> torch.Tensor:
        with torch.autocast(self.model.device.type, torch.bfloat16):
            return super()._loss(forward)


class LoraLoss(LoraUnderAutocast, Loss):
    """Under autocast, with the logits left out."""


class PackedLora(Lora):
    """Each row holds several sequences, which transformers tells apart by their positions."""

    needs_mask = True
    sequence_tokens = 512

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        positions = torch.arange(tokens, device=self.model.device) % self.sequence_tokens
        return super()._arguments(batch, tokens) | {"position_ids": positions.repeat(batch, 1)}
