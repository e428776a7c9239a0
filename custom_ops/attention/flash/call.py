"""What the launches of one call of attention share: its window, its mask's summary and the forms of its tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import config, varlen
from opweld.custom_ops.attention.flash import summary as summary_kernels
from opweld.custom_ops.attention.flash.dropout import dropout_arguments
from opweld.custom_ops.attention.flash.window import local_window
from opweld.custom_ops.common import ragged
from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.common.tiles import tile_source, tma_can_read
from opweld.custom_ops.runtime.devices import DeviceInfo, device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls import flash as fake
from opweld.fake_impls.checks import empty


def summarize_mask(
    summary: Tensor,
    mask: Tensor,
    q_len: int,
    k_len: int,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    mask_fill: float | None,
) -> None:
    batch, heads, _ = summary.shape
    q_blocks, k_blocks = fake.summary_blocks(q_len), fake.summary_blocks(k_len)
    kinds = empty(mask, (batch * heads * q_blocks * k_blocks,), torch.int8)
    shared = {"summary": strided(summary), "q_len": q_len, "k_len": k_len, "heads": heads}
    window = local_window(q_len, k_len, causal, bottom_right, window_left, window_right)
    reading = {"mask": mask_argument(mask, k_len), "mask_fill": mask_fill, **window._asdict(), **shared}
    block_m, device = 8, mask.device
    programs = batch * heads * ceil_div(q_len, block_m)
    launch(summary_kernels.find_shifts, programs, device, BLOCK_M=block_m, BLOCK_N=512, **reading)
    launch(summary_kernels.classify_blocks, kinds.numel(), device, kinds=kinds, BLOCK_M=16, **reading)
    launch(summary_kernels.list_blocks, batch * heads * (q_blocks + k_blocks), device, kinds=kinds, BLOCKS=64, **shared)


@dataclass(slots=True)
class Call:
    """What forward and backward derive alike from the op's arguments."""

    device: torch.device
    problem: config.Problem
    arguments: dict[str, Any]
    l2_swizzle: int
    scale: float
    is_local: bool
    """Whether it is causal or has a window."""
    mask: Tensor | None
    sinks: Tensor | None
    summary: Tensor | None
    segments: int | None
    """Of a varlen batch; None for a dense batch."""

    @staticmethod
    def of(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        summary: Tensor | None,
        sinks: Tensor | None,
        scale: float | None,
        causal: bool,
        bottom_right: bool,
        window_left: int,
        window_right: int,
        softcap: float,
        mask_fill: float | None,
        alibi_slopes: Tensor | None,
        dropout_p: float,
        noise: Tensor | None,
        bounds: Tensor | None = None,
    ) -> "Call":
        (_, heads, q_len, head_size), (_, kv_heads, k_len, value_size) = q.shape, v.shape
        windowing = (q_len, k_len, causal, bottom_right, window_left, window_right)
        if mask is not None and summary is None:
            summary = fake.summarize_mask(mask, *windowing, mask_fill)
            summarize_mask(summary, mask, *windowing, mask_fill)
        summary, segments, longest_q = contiguous(summary), None, q_len
        if bounds is not None:
            segments, tokens = bounds.shape[1] - 1, max(q_len, k_len)
            windowing = (tokens, tokens, causal, False, window_left, window_right)
            # Only a choice of tiles rests on this bound, which holds if no sequence is empty.
            longest_q = q_len - (segments - varlen.OUTER_SEGMENTS - 1)
        scale = head_size**-0.5 if scale is None else scale
        gpu, num_queries_per_kv = device_info(q.device), heads // kv_heads
        is_local, masking = causal or max(window_left, window_right) >= 0, mask_argument(mask, k_len)
        arguments = {
            "mask": (*masking, 0) if masking and not is_local and bounds is None else masking,
            "summary": strided(summary),
            "mask_fill": mask_fill,
            "slopes": strided(alibi_slopes, rank=2),
            **dropout_arguments(dropout_p, noise),
            "bounds": bounds,
            "segments": segments,
            "q_len": q_len,
            "k_len": k_len,
            **local_window(*windowing)._asdict(),
            "heads": heads,
            "num_queries_per_kv": num_queries_per_kv,
            "score_scale": (softcap or scale) * LOG2_E.value,
            "cap_scale": scale / softcap if softcap else None,
            "HEAD_SIZE": head_size,
            "VALUE_SIZE": value_size,
            # Where the window says it all, the two alignments share a compilation.
            "BOTTOM_RIGHT": bottom_right and (alibi_slopes is not None or bounds is not None),
            "PRECISION": dot_precision(q.dtype),
        }
        width = padded_width(max(head_size, value_size))
        problem = config.Problem(gpu, q.dtype, width, longest_q, mask_bytes=0 if mask is None else mask.element_size())
        l2_swizzle = config.l2_swizzle_heads(gpu, bytes_per_head(k, v), num_queries_per_kv)
        return Call(q.device, problem, arguments, l2_swizzle, scale, is_local, mask, sinks, summary, segments)

    @property
    def reads_dense_mask(self) -> bool:
        """Whether it has a mask with a row for each query."""
        return self.mask is not None and self.mask.shape[2] > 1 and self.mask.stride(2) != 0

    def count_tiles(self, length: int, block: int) -> int:
        """As `varlen.count_tiles`."""
        return ceil_div(length, block) if self.segments is None else length // block + self.segments

    def split_d(self, tiles: config.Tiles) -> tuple[int, int]:
        """Of a key, and of a value."""
        sizes = self.arguments["HEAD_SIZE"], self.arguments["VALUE_SIZE"]
        return ceil_div(sizes[0], tiles.block_d[0]), ceil_div(sizes[1], tiles.block_d[1])

    def target(self, tensor: Tensor) -> tuple[Any, ...] | None:
        return strided(tensor) if self.segments is None else ragged.strided_by_token(tensor)

    def reads_by_tma(self, *operands: Tensor) -> bool:
        describable = self.segments is None or all(map(ragged.has_ragged_descriptor, operands))
        return describable and uses_tma(self.problem.gpu, *operands)

    def source(self, tensor: Tensor, rows: int, columns: int, tma: bool) -> Any:
        return (tile_source if self.segments is None else ragged.ragged_source)(tensor, rows, columns, tma)

    def tiled(self, tiles: config.Tiles, by_query: dict[str, Tensor], by_key: dict[str, Tensor]) -> dict[str, Any]:
        """The kernel arguments that depend on the tiles."""
        tma = self.reads_by_tma(*by_query.values(), *by_key.values())
        of_key = min(padded_width(self.arguments["HEAD_SIZE"]), tiles.block_d[0])
        of_value = min(padded_width(self.arguments["VALUE_SIZE"]), tiles.block_d[1])
        sources = {
            name: self.source(tensor, rows, of_key if name in ("q", "k") else of_value, tma)
            for rows, tensors in ((tiles.block_m, by_query), (tiles.block_n, by_key))
            for name, tensor in tensors.items()
        }
        sizes = {
            "BLOCK_M": tiles.block_m,
            "BLOCK_N": tiles.block_n,
            "HEAD_SIZE_PADDED": of_key,
            "VALUE_SIZE_PADDED": of_value,
        }
        return dict(sources, **sizes, num_warps=tiles.num_warps, num_stages=tiles.num_stages, maxnreg=tiles.maxnreg)


def uses_tma(gpu: DeviceInfo, *operands: Tensor) -> bool:
    return gpu.has_tma and operands[0].dtype != torch.float32 and tma_can_read(*operands)


def mask_argument(mask: Tensor | None, k_len: int) -> tuple[Any, ...] | None:
    argument = strided(mask)
    return argument and (*argument, k_len)


def head_widths(head_size: int, value_size: int) -> dict[str, int]:
    return {
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": value_size,
        "HEAD_SIZE_PADDED": padded_width(head_size),
        "VALUE_SIZE_PADDED": padded_width(value_size),
    }


def padded_width(head_size: int) -> int:
    return power_of_two_above(head_size, least=16)


def bytes_per_head(*tensors: Tensor) -> int:
    return sum(tensor.shape[2] * tensor.shape[3] * tensor.element_size() for tensor in tensors)
