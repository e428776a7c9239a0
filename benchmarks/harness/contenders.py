"""Who races on a model: opweld, and whatever a competent user would get without it."""

import dataclasses
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations import hub_kernels

from opweld.benchmarks.harness.tasks.base import Task
from opweld.benchmarks.harness.tasks.inference import Decode, Generate, Prefill
from opweld.custom_ops.gemm.quantized.rounding import WIDE, check_format
from opweld.graph_passes.options import Options

# What to install, by the name that is imported.
_DISTRIBUTIONS = {"fla": "fla-core", "liger_kernel": "liger-kernel"}
_MASKLESS = "sdpa_without_mask"


@dataclass(frozen=True)
class Contender:
    name: str
    backend: str | None
    """The backend of `torch.compile`; None runs the model as it is."""
    options: Mapping[str, Any] = field(default_factory=dict)
    weights: str | None = None
    """The format that `opweld.quantize` rounds the model to first."""
    activations: str = WIDE
    accelerates: bool = False
    """Calls the model after `opweld.accelerate`, and not through `torch.compile`."""
    module: str | None = None
    """What it needs of another package. That is imported before the model is."""
    patch: Callable[[Any], None] | None = None
    """Changes the model, once eager's result has been taken."""
    tunes: bool = False
    """Searches for its kernels' settings by timing them, and so must have the GPU to itself for that."""
    kernels_alone: bool = False
    """Its time is the sum of its kernels', as if the host cost nothing."""


def missing_package(module: str | None) -> str | None:
    """Why something that needs this module cannot run here."""
    package = module and module.partition(".")[0]
    if not package or importlib.util.find_spec(package):
        return None
    return f"it needs the package {_DISTRIBUTIONS.get(package, package)}"


def _mask_unless_implied(**settings: Any) -> torch.Tensor | None:
    """No mask where SDPA's `is_causal` says it all. Packing would need one, and is not seen here."""
    window, is_square = settings.get("local_size"), settings["q_length"] == settings["kv_length"]
    is_plain = is_square and settings.get("attention_mask") is None and not settings.get("use_vmap")
    if is_plain and (window is None or settings["kv_length"] < window):
        return None
    return _sdpa_mask(**settings)


_sdpa_mask = AttentionMaskInterface()["sdpa"]


def _drop_mask(model: Any) -> None:
    """Without a mask, transformers' own function calls SDPA with `is_causal` and `enable_gqa`."""
    AttentionInterface.register(_MASKLESS, AttentionInterface()["sdpa"])
    AttentionMaskInterface.register(_MASKLESS, _mask_unless_implied)
    _set_attention(model, _MASKLESS)


def _use_flex(model: Any) -> None:
    _set_attention(model, "flex_attention")


def _set_attention(model: Any, name: str) -> None:
    model.set_attn_implementation(name)
    if model.config._attn_implementation != name:  # transformers only warns.
        raise ValueError(f"{type(model).__name__} cannot change its attention")


def _keep_fla(model: Any) -> None:
    """transformers sets FLA aside for export, and torch 2.11 calls every compilation one. Newer releases do not."""
    hub_kernels.is_torchdynamo_exporting = lambda: False


def _keep_fla_and_drop_mask(model: Any) -> None:
    _keep_fla(model)
    _drop_mask(model)


def _liger_patches() -> Mapping[str, Callable[..., None]]:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return MODEL_TYPE_TO_APPLY_LIGER_FN


def _patch_with_liger(model: Any) -> None:
    """This also changes transformers' classes, which is harmless in a trial's own process."""
    if model.config.model_type not in _liger_patches():
        raise ValueError(f"Liger has no patches for {model.config.model_type}")
    within_peft = model.get_base_model() if hasattr(model, "get_base_model") else model
    _liger_patches()[model.config.model_type](model=within_peft)


def _round_with_torchao(model: Any) -> None:
    """The output layer stays dense, as under `opweld.quantize`. torchao also turns Inductor's tuning on."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    is_decoder = isinstance(model, PreTrainedModel)
    head = model.get_output_embeddings() if is_decoder else None
    settings = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())
    quantize_(model, settings, lambda module, _: isinstance(module, torch.nn.Linear) and module is not head)
    if is_decoder and _can_drop_mask(model):
        _drop_mask(model)


OPWELD = Contender("opweld", "opweld")
ACCELERATED = Contender("opweld[accelerate]", "opweld", accelerates=True)
DECODE_STEP = Contender("opweld's decode step", "opweld")
IN_16_BITS = Contender("opweld in bf16", "opweld")

EAGER = Contender("eager", None)
INDUCTOR = Contender("Inductor", "inductor")
NO_MASK = Contender("Inductor, no mask", "inductor", patch=_drop_mask)
TUNED = Contender("Inductor, tuned", "inductor", {"coordinate_descent_tuning": True}, tunes=True)
KERNELS_ALONE = Contender("Inductor's kernels alone", "inductor", {"triton.cudagraphs": False}, kernels_alone=True)
FLEX = Contender("FlexAttention", "inductor", patch=_use_flex)
EAGER_FLA = Contender("eager with FLA", None, module="fla.ops")
INDUCTOR_FLA = Contender("Inductor with FLA", "inductor", module="fla.ops", patch=_keep_fla)
NO_MASK_FLA = Contender("Inductor with FLA, no mask", "inductor", module="fla.ops", patch=_keep_fla_and_drop_mask)
TORCHAO = Contender("torchao FP8", "inductor", module="torchao", patch=_round_with_torchao, tunes=True)
LIGER = Contender("Liger", None, module="liger_kernel", patch=_patch_with_liger)


def variant(options: Mapping[str, Any]) -> Contender:
    """opweld with other options, for an ablation."""
    try:
        Options.parse(options=options)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"bad variant: {str(error).partition(', known options')[0]}") from error
    settings = " ".join(f"{key.removeprefix('opweld.')}={value}" for key, value in options.items())
    return Contender(f"opweld[{settings}]", "opweld", options)


def quantized(format: str) -> Contender:
    check_format(format)
    return Contender(f"opweld[{format}]", "opweld", weights=format)


def with_leave_to_round(contender: Contender, task: type[Task]) -> Contender:
    """One of ours, which takes what the task allows it."""
    if task.precision:
        return dataclasses.replace(contender, options={"opweld.precision": task.precision, **contender.options})
    if task.weights and not contender.weights:
        return dataclasses.replace(contender, weights=task.weights, activations=task.weights)
    return contender


def baselines_for(model: Any, task: type[Task]) -> list[Contender]:
    """Every baseline that can do this task on this model, whether its package is installed or not."""
    if task.package == "diffusers":
        return [INDUCTOR, *[TORCHAO] * bool(task.weights), EAGER]
    decodes, has_window = issubclass(task, Decode | Generate), _has_window(model.config.get_text_config())
    # SDPA is at its best where nothing is masked, or only what `is_causal` or padding hides.
    suits_flex = has_window or not model._supports_sdpa or (task.trains and task.needs_mask)
    drops_mask, uses_fla = not task.needs_mask and _can_drop_mask(model), _can_use_fla(model)
    applies = [
        (INDUCTOR, True),
        (NO_MASK, drops_mask),
        (TUNED, decodes),
        # A sliding cache keeps its length in Python, so torch records a CUDA graph at every step.
        (KERNELS_ALONE, task is Decode and has_window),
        (FLEX, not decodes and suits_flex and model._supports_flex_attn),
        (NO_MASK_FLA if drops_mask else INDUCTOR_FLA, uses_fla),
        (EAGER_FLA, uses_fla),
        (TORCHAO, bool(task.weights)),
        (IN_16_BITS, task.weights == "fp8-block128"),
        (LIGER, (task.trains or issubclass(task, Prefill)) and _may_suit_liger(model)),
        (EAGER, True),
    ]
    return [baseline for baseline, does in applies if does]


def _has_window(config: Any) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return not {"sliding_attention", "chunked_attention"}.isdisjoint(layer_types)
    return bool(getattr(config, "sliding_window", None))


def _can_drop_mask(model: Any) -> bool:
    """An indexer adds its choice of keys to the mask, and so needs one."""
    has_indexer = hasattr(model.config.get_text_config(), "index_topk")
    return model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation() and not has_indexer


def _can_use_fla(model: Any) -> bool:
    """Such a model names the package in the decorator that swaps the kernels in."""
    return '"fla"' in inspect.getsource(importlib.import_module(type(model).__module__))


def _may_suit_liger(model: Any) -> bool:
    return model.can_generate() and bool(missing_package(LIGER.module) or model.config.model_type in _liger_patches())
