"""One layer's KV cache: its tensors, its format and its block table, kept together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld import custom_ops  # noqa: F401  (registers the ops)
from opweld.fake_impls.checks import Checks
from opweld.fake_impls.kv_cache import FORMATS, PLAIN, SCALE_DTYPE, Codec, check_head_size


@dataclass(eq=False)
class KVCache:
    """Tensors of [pages, key heads, page size, row]. The caller keeps each sequence's length.

    Without a `block_table`, page `b` is the whole of sequence `b`.
    """

    k: Tensor
    v: Tensor
    block_table: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    format: str = "16-bit"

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
    ) -> "KVCache":
        """A cache of zeros. The format "16-bit" holds keys and values as they come, in `dtype`."""
        checks = Checks("KVCache.allocate", torch.device("cpu"))
        checks.choice("format", format, FORMATS)
        checks.dtype("dtype", dtype)

        def side(codec: Codec, name: str, channels: int) -> tuple[Tensor, Tensor | None]:
            check_head_size(checks, name, channels, format)
            row, scales = channels // codec.codes_per_element, codec.scales_per_row(channels)
            rows = torch.zeros(pages, heads, page_size, row, dtype=codec.dtype or dtype, device=device)
            return rows, None if codec is PLAIN else rows.new_zeros(pages, heads, page_size, scales, dtype=SCALE_DTYPE)

        k, k_scales = side(FORMATS[format][0], "head_size", head_size)
        v, v_scales = side(FORMATS[format][1], "value_size", head_size if value_size is None else value_size)
        return cls(k, v, block_table, k_scales, v_scales, format)

    @property
    def tensors(self) -> list[Tensor]:
        """The rows and their scales."""
        return [tensor for tensor in (self.k, self.v, self.k_scales, self.v_scales) if tensor is not None]

    @property
    def bytes_per_token(self) -> int:
        """Of keys, values and scales, over all heads."""
        return sum(tensor.shape[1] * tensor.shape[3] * tensor.element_size() for tensor in self.tensors)

    def append(self, k: Tensor, v: Tensor, positions: Tensor, counts: Tensor | None = None) -> None:
        """`kv_cache_append` on this cache."""
        torch.ops.opweld.kv_cache_append(k, v, self.k, self.v, positions, *self._layout, counts)

    def rope_append(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, **options: Any
    ) -> Tensor:
        """`rope_cache_append` on this cache."""
        return torch.ops.opweld.rope_cache_append(
            q, k, v, cos, sin, self.k, self.v, positions, *self._layout, **options
        )

    def attend(
        self, q: Tensor, lengths: Tensor | None = None, *, return_lse: bool = False, **options: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`cache_attention` over this cache."""
        out, lse = torch.ops.opweld.cache_attention(q, self.k, self.v, lengths, *self._layout, **options)
        return (out, lse) if return_lse else out

    @property
    def _layout(self) -> tuple[Tensor | None, Tensor | None, Tensor | None, str]:
        return self.block_table, self.k_scales, self.v_scales, self.format
