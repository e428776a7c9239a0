"""Launches of the kernels that draw tokens: two without filters, four with min-p, and six with top-k or top-p."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.custom_ops.sampling.tokens import blocks, bracket, config, draw, plan, warp
from opweld.fake_impls.checks import empty
from opweld.fake_impls.tokens import BLOCK_SIZE


class _Rows:
    """The logits that a call's kernels read, and the passes that both ops make over them."""

    def __init__(self, logits: Tensor, penalty: tuple[Any, ...] | None = None) -> None:
        self.logits, self.gpu = logits, device_info(logits.device)
        self.batch, self.vocab_size = logits.shape
        self.num_blocks = ceil_div(self.vocab_size, BLOCK_SIZE)
        self.num_tiles = ceil_div(self.num_blocks, config.TILE_BLOCKS)
        self.source = {"logits": strided(logits), "penalty": penalty}

    def in_splits(self, kernel: Any, splits: int, /, **arguments: Any) -> None:
        # Several kernels compute a token's logit and weight, and must round them alike.
        options = {"num_warps": config.WARPS, "enable_fp_fusion": False, **pdl_options(self.gpu)}
        launch(kernel, self.batch * splits, self.logits.device, vocab_size=self.vocab_size, **options | arguments)

    def in_tiles(self, kernel: Any, /, **arguments: Any) -> None:
        self.in_splits(kernel, self.num_tiles, num_warps=config.STREAM_WARPS, **arguments)

    def one_each(self, kernel: Any, /, **arguments: Any) -> None:
        block_n = power_of_two_above(self.num_blocks, least=32 * config.WARPS)
        self.in_splits(kernel, 1, BLOCK_N=block_n, **arguments)

    def stats(self, temperature: Tensor | None) -> Tensor:
        stats = empty(self.logits, (self.batch, 2, self.num_blocks), torch.float32)
        arguments = {"stats": stats, "temperature": strided(temperature), "TILE_BLOCKS": config.TILE_BLOCKS}
        self.in_tiles(blocks.block_stats, **self.source, **arguments)
        return stats

    def scratch(self, lists: bool) -> tuple[Tensor, ...]:
        """As `plan.scratch_of` reads it. Ties can fill a list with its whole row, but little of one is ever touched."""
        parts = (
            (plan.NUM_FIELDS.value, torch.float32),
            (plan.NUM_TALLIES.value, torch.int64),
            (self.num_blocks, torch.int64),
            (self.num_blocks, torch.int32),
            (self.vocab_size if lists else 1, torch.int32),
        )
        return tuple(empty(self.logits, (self.batch, width), dtype) for width, dtype in parts)

    def list_brackets(self, scratch: tuple[Tensor, ...], rounds: int) -> None:
        splits = config.num_splits(self.batch, self.num_blocks, self.gpu)
        arguments = {"scratch": scratch, "num_splits": splits, "TILE_BLOCKS": config.TILE_BLOCKS, **self.source}
        for done in range(rounds):
            self.in_splits(bracket.narrow_bracket, splits, rounds=done, **arguments)
        self.in_splits(bracket.list_bracket, splits, rounds=rounds, **arguments)


def sample_tokens(
    outputs: tuple[Tensor, Tensor],
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    offsets: Tensor,
    counts: Tensor | None,
    slots: Tensor | None,
    penalties: Tensor | None,
) -> None:
    if not logits.numel():
        return
    penalty = None
    if counts is not None and counts.numel():
        penalty = (*(part for each in (counts, slots, penalties) for part in strided(each) or ()), counts.shape[0])
    rows, searches = _Rows(logits, penalty), top_k is not None or top_p is not None
    scratch = rows.scratch(lists=searches) if searches or min_p is not None else None
    shared = {"scratch": scratch, "stats": rows.stats(temperature), "temperature": strided(temperature)}
    if scratch is not None:
        filters = {"top_k": strided(top_k), "top_p": strided(top_p), "min_p": strided(min_p)}
        rows.one_each(plan.plan_rows, FEW_BLOCKS=config.FEW_BLOCKS, **shared, **filters)
        rows.list_brackets(scratch, config.ROUNDS if searches else 0)
    rows.one_each(
        draw.choose_token,
        tokens=outputs[0],
        logprobs=outputs[1],
        seeds=strided(seeds),
        offsets=strided(offsets),
        LANES=config.LANES,
        **shared,
        **rows.source,
    )


def warp_logits(
    outputs: tuple[Tensor, Tensor],
    logits: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    repetition_penalty: float,
    seen: Tensor | None,
    first_seen: Tensor | None,
    times: Tensor | None,
) -> None:
    if not logits.numel():
        return
    scores, is_sound = outputs
    rows, block_v = _Rows(scores), config.TILE_BLOCKS * BLOCK_SIZE
    rows.in_tiles(
        warp.scale_logits,
        scores=scores,
        logits=strided(logits),
        seen=strided(seen if seen is not None and seen.numel() else None),
        first_seen=strided(first_seen),
        num_seen=0 if seen is None else seen.shape[1],
        penalty=repetition_penalty,
        # On a GPU torch too divides by a scalar in this way.
        inverse_penalty=1 / repetition_penalty,
        inverse_temperature=1 / temperature,
        BLOCK_V=block_v,
        BLOCK_SEEN=config.BLOCK_SEEN,
    )
    top_k = top_k if top_k < rows.vocab_size else 0
    searches = top_k > 0 or top_p < 1
    if not searches and not min_p and times is None:
        return
    scratch = rows.scratch(lists=searches)
    rows.one_each(
        warp.plan_alike,
        is_sound=None if times is None else is_sound,
        scratch=scratch,
        stats=rows.stats(None),
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        FEW_BLOCKS=config.FEW_BLOCKS,
    )
    if searches:
        rows.list_brackets(scratch, 0 if 0 < top_k <= config.FEW_BLOCKS else config.ROUNDS)
        rows.one_each(warp.raise_floor, scratch=scratch, logits=strided(scores), LANES=config.LANES)
    masking = {"scores": scores, "plans": scratch[0], "times": strided(times), "BLOCK_V": block_v}
    rows.in_tiles(warp.mask_scores, **masking)
