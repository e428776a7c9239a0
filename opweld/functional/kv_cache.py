"""Attention over a KV cache, and `KVCache`, which keeps one layer's tensors, format and block table together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.kv_cache import visible
from opweld.fake_impls import kv_cache as fake
from opweld.fake_impls.checks import Checks
from opweld.fake_impls.kv_cache import CODECS, PLAIN, SCALE_DTYPE, Codec, check_head_size
from opweld.functional.wrapping import wrap_op

cache_attention = wrap_op(fake.cache_attention)
paged_attention = wrap_op(fake.paged_attention)
merge_attention_states = wrap_op(fake.merge_attention_states)
visible_range = wrap_op(visible.visible_range)


@dataclass(eq=False)
class KVCache:
    """One layer's KV cache. The caller keeps the lengths, on the device, so one CUDA graph serves them all.

    `KVCache(k, v)` wraps the tensors of transformers' static cache, and `KVCache.allocate` makes new ones. Head sizes
    go up to 512, and are 64, 128 or 256 when quantised. A sequence holds up to 2^29 positions.

    Attributes:
        k, v: [pages, key heads, page size, row], at any strides.
        block_table: [B, pages of a sequence]: where each sequence's pages are. Without one, page b is the whole of
            sequence b.
        k_scales, v_scales: float16 [pages, key heads, page size, groups], in the quantised formats.
        format: "16-bit" holds keys and values as they come, in the queries' dtype. "int8-group64" and "fp8" take about
            half the bytes, and "rk8v4", with int8 keys and int4 values, about 40%. "fp8-static" is "fp8" with
            calibrated scales in place of each row's own. Its keys are not rotated, and larger values saturate.
        static_scales: [2, key heads], for the keys and the values of "fp8-static". They are rounded to float16.
    """

    k: Tensor
    v: Tensor
    block_table: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    format: str = "16-bit"
    static_scales: Tensor | None = None

    @classmethod
    def allocate(
        cls,
        pages: int,
        heads: int,
        page_size: int,
        head_size: int,
        format: str = "16-bit",
        *,
        value_size: int | None = None,
        block_table: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        static_scales: Tensor | None = None,
    ) -> "KVCache":
        """A cache of zeros, with `pages` pages of `page_size` tokens for `heads` key heads.

        `value_size` is the values' head size, if it is not `head_size`. Only the format "16-bit" uses `dtype`.
        """
        checks = Checks("KVCache.allocate", torch.device("cpu"))
        checks.choice("format", format, CODECS)
        checks.dtype("dtype", dtype)

        def side(codec: Codec, name: str, channels: int) -> tuple[Tensor, Tensor | None]:
            check_head_size(checks, name, channels, format)
            row, scales = channels // codec.codes_per_element, codec.scales_per_row(channels)
            rows = torch.zeros(pages, heads, page_size, row, dtype=codec.dtype or dtype, device=device)
            return rows, None if codec is PLAIN else rows.new_zeros(pages, heads, page_size, scales, dtype=SCALE_DTYPE)

        k, k_scales = side(CODECS[format][0], "head_size", head_size)
        v, v_scales = side(CODECS[format][1], "value_size", head_size if value_size is None else value_size)
        return cls(k, v, block_table, k_scales, v_scales, format, static_scales)

    @property
    def tensors(self) -> list[Tensor]:
        """The keys, the values, and their scales if they have any."""
        return [tensor for tensor in (self.k, self.v, self.k_scales, self.v_scales) if tensor is not None]

    @property
    def bytes_per_token(self) -> int:
        """The bytes of one token's keys, values and scales, over all heads."""
        return sum(tensor.shape[1] * tensor.shape[3] * tensor.element_size() for tensor in self.tensors)

    def append(self, k: Tensor, v: Tensor, positions: Tensor, counts: Tensor | None = None) -> None:
        """Write [B, key heads, T, D] keys and values at `positions`, as `kv_cache_append` does."""
        torch.ops.opweld.kv_cache_append(k, v, self.k, self.v, positions, *self._layout, counts, self.static_scales)

    def rope_append(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, **options: Any
    ) -> Tensor:
        """Rotate q and k, write k and v, and return q. The options are the keywords of `rope_cache_append`."""
        return torch.ops.opweld.rope_cache_append(
            q, k, v, cos, sin, self.k, self.v, positions, *self._layout, static_scales=self.static_scales, **options
        )

    def attend(
        self, q: Tensor, lengths: Tensor | None = None, *, return_lse: bool = False, **options: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend from [B, heads, T, D] queries to each sequence's first `lengths` positions.

        The options are the keywords of `cache_attention`. Returns the output, or with `return_lse` also the
        log-sum-exp.
        """
        out, lse = cache_attention(q, self.k, self.v, lengths, *self._layout, **options)
        return (out, lse) if return_lse else out

    @property
    def _layout(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, str]:
        return self.block_table, self.k_scales, self.v_scales, self.format
