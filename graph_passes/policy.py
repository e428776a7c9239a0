"""When a fused op pays. Each rule returns the reason to leave a site to Inductor, or None to fuse it.

Correctness is settled before a rule is asked. Under dynamic shapes, sizes are those of the call being compiled.
The rules come from sweeps of the kernels and from profiles of whole models; docs/backend.md has the method.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from opweld.custom_ops.gemm.dense.config import wants_split_k
from opweld.custom_ops.gemm.quantized.eight_bit import LACKS_FP8
from opweld.custom_ops.runtime.devices import H100
from opweld.fake_impls.flash import MAX_HEAD_SIZE

Capability = tuple[int, int]

MIN_CAPABILITY = (8, 0)
FP8_CAPABILITY = (8, 9)
TENSOR_CORE_DTYPES = (torch.float16, torch.bfloat16)

# Inductor fuses these memory-bound steps with their neighbours. An opaque op prevents that and adds host time,
# which only a large tensor earns back.
MIN_NORM_ELEMENTS = 1 << 23
MIN_ROPE_ELEMENTS = 1 << 22
# Sorting the indices takes several launches, which only a large table earns back.
MIN_TABLE_ELEMENTS = 1 << 26
# The fewest logits at which a saved pass outweighs the host's time.
MIN_LOGITS = 1 << 26
# The smallest results whose residual add is worth our product. cuBLAS has more tiles to fit a layer below 1,024 wide.
MIN_RESIDUAL_ELEMENTS = 1 << 21
MIN_NARROW_RESIDUAL_ELEMENTS = 1 << 23
# Without a mask, we are ahead of cuDNN in a small call, with narrow heads on few keys, and with wider ones on many.
MAX_SMALL_SCORES = 1 << 25
SHORT_ATTENTION = 512
LONG_ATTENTION = 4096
# Below so many rows, a layer's own kernels split K or stream its weight, and its adapter is added to their result.
MIN_JOINED_ROWS = 1024
MIN_FP8_ROWS, MIN_FP8_WIDTH = 1024, 768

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
    capability: Capability | None = None
    """Of the site's GPU, or of the one that is previewed."""

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)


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
    mask: Literal["none", "keys", "dense", "bias"]  # "keys" is the same for all queries; a "bias" is added by head
    varies: bool  # its lengths are dynamic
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
    if site.mask == "bias" and not (site.trains or site.decodes or site.by_hand):
        return "a bias leaves no tile to skip, and SDPA reads it faster"
    is_rewritten_anyway = site.by_hand or site.had_mask
    if site.decodes or not site.fits_sdpa or site.mask != "none":
        return None if is_rewritten_anyway else PREFERS_TORCH
    # cuDNN makes a plan for each new length.
    if is_rewritten_anyway and site.varies:
        return None
    return None if setting.is_hopper and _beats_cudnn(site) else PREFERS_TORCH


def _beats_cudnn(site: AttentionSite) -> bool:
    """With no mask, on Hopper."""
    if site.head_size > 128:
        return site.keys >= 2048
    if site.trains or site.head_size <= 32 or site.queries <= FEW_QUERIES:
        return False
    is_small = site.heads * site.queries * site.keys <= MAX_SMALL_SCORES
    if site.head_size > 64:
        return min(site.queries, site.keys) >= LONG_ATTENTION + (not site.causal) or (is_small and site.causal)
    # cuDNN pads a short sequence to its tiles of 128, and we to ours of 64.
    return is_small or site.keys < SHORT_ATTENTION or (site.keys < 2 * SHORT_ATTENTION and site.keys % 128 > 0)


def latent_attention(setting: Setting, *, queries: int, keys: int) -> str | None:
    """Absorbing a query takes as long as expanding a key."""
    return None if keys > queries else "it has no more keys than queries, so expanding them costs no more"


def latents_worth_gathering(*, listed: int, widening: float, trains: bool) -> int:
    """From how many keys on a prompt should attend to its listed latents, and not to all keys under a mask.

    A latent takes `widening` times the work of a head's key and value. A causal mask halves the work, and its kernel
    has two thirds of the other's speed. Backward on gathered keys passes its scores through memory.
    """
    return max(int(listed * widening * 4 / 3) * (2 if trains else 1), LONG_ATTENTION)


def keys_worth_gathering(*, listed: int, group: int, trains: bool) -> int:
    """Likewise for keys that a `group` of heads shares. Fetching one from L2 takes as long as 100 heads' products."""
    return max(listed * 200 // min(max(group, 1), 16) * (2 if trains else 1), LONG_ATTENTION)


def sparse_attention(setting: Setting, *, pays: bool) -> str | None:
    if setting.dtype not in TENSOR_CORE_DTYPES:
        return "only float16 and bfloat16 attention gains"
    return None if pays else "at this length, attention under a mask is faster than gathering each query's keys"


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
    spares_launch: bool
    """A residual alone does not: it would join the next norm."""


def tiled_linear(setting: Setting, *, product: Product, streams: bool) -> str | None:
    """Our product is as fast as cuBLAS's given a wave of large tiles, and a microsecond or two slower below that."""
    rows, widths, inputs, spares_launch = product
    if not setting.is_hopper:
        return "the tiled product has been timed against cuBLAS only on Hopper"
    if any(width % 16 for width in widths):
        return "its outputs are not a multiple of 16, and cannot be written in vectors"
    if wants_split_k(H100.num_sms, rows, sum(widths), inputs):
        return "it has few outputs and many inputs, for which cuBLAS is faster"
    least = MIN_RESIDUAL_ELEMENTS if widths[0] >= 1024 else MIN_NARROW_RESIDUAL_ELEMENTS
    too_small = None if spares_launch else _too_small(rows * widths[0], least)
    return linear(setting, streams=streams, inputs=inputs) or too_small


def lora(setting: Setting) -> str | None:
    return None if setting.dtype in TENSOR_CORE_DTYPES else "only adapters on a float16 or bfloat16 layer gain"


def trained_layers(setting: Setting, *, rows: int, widths: Sequence[int], inputs: int) -> str | None:
    """An MLP gains by our product's epilogues, and layers on one input by sharing a product in both directions."""
    if reason := tiled_linear(setting, product=Product(rows, widths, inputs, True), streams=True):
        return reason
    return None if rows >= MIN_JOINED_ROWS else f"it has fewer than {MIN_JOINED_ROWS:,} rows"


def eight_bit(setting: Setting, *, integers: bool) -> str | None:
    """For layers whose weights are 8-bit already."""
    return None if integers or (setting.capability or (0, 0)) >= FP8_CAPABILITY else LACKS_FP8


def fp8(setting: Setting, *, rows: int, outputs: int, inputs: int) -> str | None:
    """Each call rounds the weight anew, which takes as long as FP8 saves on some 800 rows. `rows` are an expert's."""
    if reason := eight_bit(setting, integers=False):
        return reason
    if setting.dtype not in TENSOR_CORE_DTYPES:
        return "it runs in float32: use autocast, or a 16-bit model"
    if min(outputs, inputs) < MIN_FP8_WIDTH or outputs % 16 or inputs % 16:
        return f"it has fewer than {MIN_FP8_WIDTH} inputs or outputs, or a number that is no multiple of 16"
    return None if rows >= MIN_FP8_ROWS else f"fewer than {MIN_FP8_ROWS:,} rows meet each weight"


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


def unused_rows(setting: Setting, *, rows: int, kept: int) -> str | None:
    """A product of few rows takes as long as reading its weight, however few they are."""
    pays = rows >= 2 * max(kept, FEW_ROWS)
    return None if pays else f"too few rows are dropped to gain: {rows - kept:,} of {rows:,}"


def glu(setting: Setting) -> str | None:
    return "Inductor's own kernel already runs at the speed of memory"


def _too_small(elements: int, minimum: int) -> str | None:
    return f"too small to gain: {elements:,} elements, below {minimum:,}" if elements < minimum else None
