"""Launches of the kernels that accept drafts: two for greedy verification, and three or four for sampling."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.custom_ops.sampling.speculation import config, greedy, sampling, splits
from opweld.fake_impls.checks import empty


def accept_drafts(
    outputs: tuple[Tensor, Tensor], logits: Tensor, drafts: Tensor, uniforms: Tensor | None, draft_logits: Tensor | None
) -> None:
    batch, num_rows, vocab_size = logits.shape
    block_v = config.block_v(vocab_size)
    num_splits = ceil_div(vocab_size, block_v)
    arguments = {
        "tokens": outputs[0],
        "accepted": outputs[1],
        "stats": _split_stats(logits, is_greedy=uniforms is None),
        "drafts": strided(drafts if num_rows > 1 else None),
        "num_rows": num_rows,
        "vocab_size": vocab_size,
        "BLOCK_M": power_of_two_above(num_rows),
        "BLOCK_SPLITS": power_of_two_above(num_splits),
        "BLOCK_V": block_v,
        **pdl_options(device_info(logits.device)),
    }
    if uniforms is None:
        launch(greedy.rejection_sample_greedy, batch, logits.device, **arguments)
        return
    draft_logits = draft_logits if num_rows > 1 else None
    arguments |= {
        "masses": empty(logits, (batch, 2, arguments["BLOCK_SPLITS"]), torch.float32),
        "draft_stats": None if draft_logits is None else _split_stats(draft_logits, is_greedy=False),
        "logits": strided(logits),
        "draft_logits": strided(draft_logits),
        "uniforms": strided(uniforms),
    }
    launch(sampling.rejection_sample_random, batch * num_splits, logits.device, sums_masses=1, **arguments)
    launch(sampling.rejection_sample_random, batch, logits.device, sums_masses=0, **arguments)


def _split_stats(logits: Tensor, is_greedy: bool) -> Any:
    batch, num_rows, vocab_size = logits.shape
    block_v = config.block_v(vocab_size)
    num_splits = ceil_div(vocab_size, block_v)
    stats = strided(empty(logits, (batch, num_rows, 2, num_splits), torch.float32))
    launch(
        splits.split_stats,
        batch * num_rows * num_splits,
        logits.device,
        stats=stats,
        logits=strided(logits),
        num_rows=num_rows,
        vocab_size=vocab_size,
        GREEDY=is_greedy,
        BLOCK_V=block_v,
        **pdl_options(device_info(logits.device)),
    )
    return stats
