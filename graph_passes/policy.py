"""When a fused op pays. Each rule returns the reason to leave a site to Inductor, or None to fuse it.

Correctness is settled before a rule is asked. Under dynamic shapes, sizes are those of the call being compiled.
The rules come from profiles of whole models with each kind fused and not; docs/backend.md has the method.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from opweld.fake_impls.flash import MAX_HEAD_SIZE

Capability = tuple[int, int]

MIN_CAPABILITY = (8, 0)
TENSOR_CORE_DTYPES = (torch.float16, torch.bfloat16)

# Inductor fuses these memory-bound steps with their neighbours. An opaque op prevents that and adds host time,
# which only a large tensor earns back.
MIN_NORM_ELEMENTS = 1 << 23
MIN_ROPE_ELEMENTS = 1 << 22
# Sorting the indices takes several launches, which only a large table earns back.
MIN_TABLE_ELEMENTS = 1 << 26
# The fewest rows of a prefill's gated product, and the fewest logits, at which a saved pass outweighs the host's time.
MIN_GATED_ROWS = 1024
MIN_LOGITS = 1 << 26

# The most rows of a product, and the most queries of a sequence, that count as a decode step.
FEW_ROWS = 32
FEW_QUERIES = 16

DISABLED = "disabled by opweld.disable"
PREFERS_TORCH = "torch's own kernel is faster at these sizes, and is called in its cheapest form"
NEEDS_GRADIENT = "it needs a gradient, and its ops are for inference"
_UPCASTS = "its result is wider than its operands, which would first be copied to match"


@dataclass(frozen=True)
class Setting:
    """What every site has, whatever its kind."""

    dtype: torch.dtype
    autocast: bool
    previewed: Capability | None = None
    """The GPU to decide for in place of the site's own device."""


Rule = Callable[[Setting], str | None]


def hardware(device: torch.device) -> str | None:
    """Asked for every site, ahead of its own rule."""
    if device.type != "cuda" or torch.version.hip:
        return "not on an NVIDIA GPU (OPWELD_POLICY=always fuses it all the same)"
    return too_old(torch.cuda.get_device_capability(device))


def too_old(capability: Capability) -> str | None:
    return "the GPU is older than sm_{}{}".format(*MIN_CAPABILITY) if capability < MIN_CAPABILITY else None


@dataclass(frozen=True)
class AttentionSite:
    """An attention site, once all that the graph proves of its masks has been taken out of them."""

    heads: int  # of the queries, in the whole batch
    queries: int
    keys: int
    head_size: int
    causal: bool
    window: int | None  # the most keys that a query sees, if both sides are bounded
    mask: Literal["none", "keys", "dense", "bias"]  # "keys" is the same for all queries; a "bias" is added by head
    trains: bool
    decodes: bool  # it would become `cache_attention`
    by_hand: bool  # it is written out
    had_mask: bool  # as it is written, it reads a mask tensor
    fits_sdpa: bool  # SDPA has a fused kernel for it, with no dense mask


def attention(setting: Setting, site: AttentionSite) -> str | None:
    """`PREFERS_TORCH` makes a site that `fits_sdpa` into that call. Any other reason leaves a site as it is written."""
    if setting.dtype not in TENSOR_CORE_DTYPES:
        return "only float16 and bfloat16 attention gains"
    if site.head_size > MAX_HEAD_SIZE and not site.decodes:
        return "for heads above 256, backward computes the scores many times over" if site.trains else None
    if site.by_hand:
        return None
    if site.mask == "bias" and not site.trains and not site.decodes:
        return "a bias leaves no tile to skip, and SDPA reads it faster"
    return None if site.had_mask else "SDPA without a mask tensor already runs a flash kernel"


def cross_entropy(setting: Setting, *, logits: int) -> str | None:
    if setting.dtype not in TENSOR_CORE_DTYPES:
        return "only a float16 or bfloat16 loss gains"
    return _too_small(logits, MIN_LOGITS)


def unmeasured(setting: Setting) -> str | None:
    return "this form has not been timed against Inductor (OPWELD_POLICY=always fuses it all the same)"


def saves_launches(setting: Setting) -> str | None:
    """For sites such as routers, experts and cache writes. Few launches replace many, which pays at every size."""
    return None


def linear(setting: Setting, *, streams: bool, inputs: int) -> str | None:
    if setting.dtype not in TENSOR_CORE_DTYPES:
        return "only float16 and bfloat16 linear layers gain"
    if not streams or inputs % 16:
        return "the rows of its weight are not contiguous and aligned, and cannot be read in vectors"
    return None


class Product(NamedTuple):
    """Layers on one input of many rows."""

    rows: int
    widths: Sequence[int]
    inputs: int
    spared_passes: int


def tiled_linear(setting: Setting, *, product: Product, streams: bool, device: torch.device) -> str | None:
    capability = setting.previewed or (torch.cuda.get_device_capability(device) if device.type == "cuda" else None)
    if capability not in (None, (9, 0)):
        return "the tiled product has been timed against cuBLAS only on Hopper"
    return linear(setting, streams=streams, inputs=product.inputs)


def norm(setting: Setting, *, elements: int) -> str | None:
    if setting.autocast and setting.dtype == torch.float32:
        return "under autocast, Inductor folds the cast of its result into its own norm"
    return _too_small(elements, MIN_NORM_ELEMENTS)


def gated_norm(setting: Setting, *, elements: int, follows_rule: bool) -> str | None:
    """Between the delta rule and a linear layer, Inductor has nothing to fuse it with."""
    return None if follows_rule else norm(setting, elements=elements)


def conv(setting: Setting, *, by_token: bool) -> str | None:
    return None if by_token else "the channels of a token are not contiguous, and cannot be read in vectors"


def rope(setting: Setting, *, elements: int, upcasts: bool) -> str | None:
    return _UPCASTS if upcasts else _too_small(elements, MIN_ROPE_ELEMENTS)


def embedding(setting: Setting, *, elements: int) -> str | None:
    if setting.dtype not in TENSOR_CORE_DTYPES:
        return "only a float16 or bfloat16 table gains, whose gradient Inductor first sums in float32"
    return _too_small(elements, MIN_TABLE_ELEMENTS)


def glu(setting: Setting) -> str | None:
    return "Inductor's own kernel already runs at the speed of memory"


def _too_small(elements: int, minimum: int) -> str | None:
    return f"too small to gain: {elements:,} elements, below {minimum:,}" if elements < minimum else None
