"""A cache as the arguments of a kernel."""

from typing import Any

import triton.language as tl
from torch import Tensor

from opweld.custom_ops.attention.flash.call import padded_width
from opweld.custom_ops.attention.kv_cache.mainloop import CacheLayout
from opweld.custom_ops.runtime.launch import strided
from opweld.fake_impls.flash import MAX_LENGTH
from opweld.fake_impls.kv_cache import CODECS


def cache_arguments(
    k_cache: Tensor, v_cache: Tensor, k_scales: Tensor | None, v_scales: Tensor | None, format: str, is_paged: bool
) -> dict[str, Any]:
    (num_pages, _, page_size, head_size), (key_codec, value_codec) = k_cache.shape, CODECS[format]
    value_size = v_cache.shape[3] * value_codec.codes_per_element
    layout = CacheLayout(
        head_size=head_size,
        value_size=value_size,
        head_size_padded=padded_width(head_size),
        value_size_padded=padded_width(value_size),
        key_kind=key_codec.kind,
        value_kind=value_codec.kind,
        key_groups=key_codec.scales_per_row(head_size),
        value_groups=value_codec.scales_per_row(value_size),
        rotated=key_codec.rotates_keys,
        page_size=page_size if is_paged else None,
        aligned=k_scales is not None and _holds_words(k_cache) and _holds_words(v_cache),
    )
    return {
        "keys": (by_slot(k_cache), by_slot(k_scales)),
        "values": (by_slot(v_cache), by_slot(v_scales)),
        "num_pages": num_pages,
        "CACHE": layout,
    }


def by_slot(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """A strided tensor whose step from slot to slot is compiled in. A model has one such step, at any length."""
    parts = strided(tensor)
    return parts and (*parts[:3], tl.constexpr(parts[3]), parts[4])


def window_size(window: int) -> int:
    return 2 * MAX_LENGTH if window < 0 else min(window, 2 * MAX_LENGTH)


def _holds_words(codes: Tensor) -> bool:
    *outer, inner = codes.stride()
    return inner == 1 and not any(offset % 2 for offset in (codes.data_ptr(), *outer))
