"""What a model is asked to do in a benchmark."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from transformers import CompileConfig, StaticCache
from transformers.modeling_outputs import CausalLMOutput

from opweld.benchmarks.harness.networks import Kind
from opweld.benchmarks.harness.trial import relative_difference
from opweld.graph_passes.compat.torch_internals import options_of_mode
from opweld.hf import accelerate
from opweld.hf.models import prefill_arguments, prompt_length, random_tokens
from opweld.hf.speculative.choosing import Chooser
from opweld.hf.speculative.decoder import Decoder
from opweld.hf.speculative.progress import Progress
from opweld.hf.speculative.rounds import verify

Forward = Callable[..., Any]


class Task(ABC):
    """The inputs and state of a sequence of calls. Two instances for one model make the same sequence."""

    group: ClassVar[str]
    """The heading that the chart lists it under."""
    default_tokens: ClassVar[int]
    default_batch: ClassVar[int] = 1
    calls_per_round: ClassVar[int] = 5
    kinds: ClassVar[tuple[Kind, ...]] = (Kind.DECODER,)
    """The models that can do it."""
    package: ClassVar[str | None] = None
    trains: ClassVar[bool] = False
    needs_mask: ClassVar[bool] = False
    """Whether padding, packing or a cache's empty slots hide some keys."""
    mode: ClassVar[str] = "default"
    """The mode of `torch.compile` in which this task is usually run."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        torch.manual_seed(0)
        self.model, self.shape = model.train(self.trains), (batch, tokens)
        self.arguments = self._arguments(batch, tokens)

    @classmethod
    def adapt(cls, model: Any) -> Any:
        """The model that every contender starts from."""
        return model

    def compile(self, backend: str | None, options: Mapping[str, Any]) -> Forward:
        """What to make the calls through. Without a backend, that is the model as it is."""
        if backend is None:
            return self.forward
        return torch.compile(self.forward, backend=backend, options={**options_of_mode(self.mode), **options})

    @property
    def forward(self) -> Forward:
        return self.model

    def step(self, forward: Forward) -> torch.Tensor:
        """Make the next call."""
        with torch.no_grad():
            return forward(**self.arguments)[0]

    def result(self, output: torch.Tensor) -> torch.Tensor:
        """A copy of what the step that returned `output` computed, to compare between contenders."""
        return output.to("cpu", torch.float32, copy=True)

    @classmethod
    def eager_result(cls, model: Any, batch: int, tokens: int, calls: int) -> torch.Tensor | None:
        """What eager computes in the last of so many calls, if that can be known beforehand."""
        task = cls(model, batch, tokens)
        for _ in range(calls if cls.added_tokens(calls) else 1):
            output = task.step(task.forward)
        return task.result(output)

    def difference(self, output: torch.Tensor, eager_result: torch.Tensor | None) -> float:
        assert eager_result is not None
        return relative_difference(self.result(output), eager_result)

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        """By how many tokens the sequence has grown after so many calls."""
        return 0

    @classmethod
    def length(cls, model: Any, requested: int | None, calls: int) -> int:
        """The tokens in each sequence. A request that the model cannot take raises `ValueError`."""
        return prompt_length(model.config, requested, cls.default_tokens, spare=cls.added_tokens(calls))

    @classmethod
    def working_bytes(cls, model: Any, batch: int, tokens: int, is_compiled: bool) -> int:
        """An estimate of the most that is needed beside the weights. A compiler keeps about half of what eager does."""
        config = model.config.get_text_config()
        # Attention written by hand holds about four 16-bit copies of the scores at once, and an indexer two in 32 bits.
        heads = config.num_attention_heads if config._attn_implementation == "eager" else 0
        scores = 8 * max(heads, getattr(config, "index_n_heads", 0)) * tokens
        return batch * tokens * (80 * config.hidden_size + scores) // (2 if is_compiled else 1)

    @classmethod
    def checking_bytes(cls, model: Any, batch: int, tokens: int) -> int:
        """The same for `eager_result`."""
        return cls.working_bytes(model, batch, tokens, is_compiled=False)

    @abstractmethod
    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        """The keywords of each call."""


class Prefill(Task):
    """One pass over a prompt."""

    group = "Prefill"
    default_tokens = 4096
    kinds = (Kind.DECODER, Kind.ENCODER)

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        return prefill_arguments(self.model, random_tokens(self.model, batch, tokens))


class PrefillInFP8(Prefill):
    """As `Prefill`, for a user who accepts weights in FP8."""


class Decode(Task):
    """One more token after a prompt.

    As in `generate()`, each call moves on by one position. Rewinding the cache would hide what new lengths cost.
    """

    group = "Decoding"
    default_tokens = 1024
    calls_per_round = 20
    needs_mask = True
    mode = "reduce-overhead"
    free_positions = 3072

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        if calls > cls.free_positions:
            raise ValueError(f"{calls} decode steps would overrun the cache's {cls.free_positions}: use fewer rounds")
        return calls

    @classmethod
    def working_bytes(cls, model: Any, batch: int, tokens: int, is_compiled: bool) -> int:
        config = model.config.get_text_config()
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        cache = 4 * config.num_hidden_layers * heads * head * batch * (tokens + cls.free_positions)
        return cache + super().working_bytes(model, batch, tokens, is_compiled)

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        cache = StaticCache(self.model.config, max_cache_len=tokens + self.free_positions)
        arguments = prefill_arguments(self.model, random_tokens(self.model, batch, tokens))
        arguments |= {"past_key_values": cache, "use_cache": True}
        with torch.no_grad():
            self.model(**arguments)
        return arguments | {"input_ids": random_tokens(self.model, batch, 1)}


class Verify(Decode):
    """The model's part of a speculative round: it reads the drafts, judges them greedily, and rolls its cache back.

    The drafts are random, and so refused. The launches are the same for any number accepted.
    """

    group = "Speculation"
    drafts = 3

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        return super().added_tokens(calls + cls.drafts)

    @property
    def forward(self) -> Forward:
        return _verified_logits

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        input_ids = random_tokens(self.model, batch, tokens)
        mask = torch.ones_like(input_ids)
        progress = Progress(batch, tokens + self.free_positions, input_ids.device)
        progress.restart(mask, self.free_positions)
        with torch.no_grad():
            target = Decoder(self.model, progress)
            target.prefill(input_ids, mask)
        chooser = Chooser(batch, self.drafts, input_ids.device)
        return {"target": target, "chooser": chooser, "tokens": random_tokens(self.model, batch, self.drafts + 1)}


def _verified_logits(target: Decoder, chooser: Chooser, tokens: torch.Tensor) -> tuple[torch.Tensor]:
    return (verify(target, chooser, tokens).outputs,)


class _LastScores:
    """A class, since transformers reads the signature of `__call__` for every token, which is slow for a function."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.scores = scores
        return scores


class Generate(Task):
    """A whole greedy `generate()`: after `opweld.accelerate`, or with the static cache that transformers compiles."""

    group = "Decoding"
    default_tokens = 1024
    calls_per_round = 1
    needs_mask = True
    new_tokens = 256

    def compile(self, backend: str | None, options: Mapping[str, Any]) -> Forward:
        if backend == "opweld":
            return accelerate(self.model, options=options).generate
        if backend is None:
            return self.model.generate
        spelt_out: dict[str, Any] = {"mode": None, "options": {**options_of_mode(Decode.mode), **options}}
        settings = CompileConfig(**spelt_out) if options else None
        return partial(self.model.generate, cache_implementation="static", compile_config=settings)

    def step(self, forward: Forward) -> torch.Tensor:
        last = _LastScores()
        self._sequences = forward(**self.arguments, logits_processor=[last])
        return last.scores

    @classmethod
    def eager_result(cls, model: Any, batch: int, tokens: int, calls: int) -> None:
        """One near tie would change all the tokens that follow, so eager is given the contender's own afterwards."""

    def difference(self, output: torch.Tensor, eager_result: torch.Tensor | None) -> float:
        with torch.no_grad():
            logits = self.model(**prefill_arguments(self.model, self._sequences[:, :-1])).logits[:, -1]
        return super().difference(output, self.result(logits))

    @classmethod
    def added_tokens(cls, calls: int) -> int:
        return cls.new_tokens

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        input_ids = random_tokens(self.model, batch, tokens)
        settings = {"max_new_tokens": self.new_tokens, "do_sample": False, "eos_token_id": None}
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **settings}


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


class PackedLora(Lora):
    """Each row holds several sequences, which transformers tells apart by their positions."""

    needs_mask = True
    sequence_tokens = 512

    def _arguments(self, batch: int, tokens: int) -> dict[str, Any]:
        positions = torch.arange(tokens, device=self.model.device) % self.sequence_tokens
        return super()._arguments(batch, tokens) | {"position_ids": positions.repeat(batch, 1)}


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


TASKS: dict[str, type[Task]] = {
    "prefill": Prefill,
    "prefill-fp8": PrefillInFP8,
    "decode": Decode,
    "verify": Verify,
    "generate": Generate,
    "train": Train,
    "loss": Loss,
    "lora": Lora,
    "lora-autocast": LoraUnderAutocast,
    "lora-packed": PackedLora,
    "encode": Encode,
    "images": Images,
    "denoise": Denoise,
}
