"""Launches of the kernels that accept drafts: two for the greedy rule, and three or four for sampling."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
from opweld.custom_ops.sampling.speculation import config, greedy, sampling, slices
from opweld.fake_impls.checks import empty


def accept_drafts(
    outputs: tuple[Tensor, Tensor], logits: Tensor, drafts: Tensor, uniforms: Tensor | None, draft_logits: Tensor | None
) -> None:
    batch, row_count, vocabulary = logits.shape
    width = config.slice_width(vocabulary)
    slice_count = ceil_div(vocabulary, width)
    arguments = {
        "tokens": outputs[0],
        "accepted": outputs[1],
        "summary": _summarize(logits, is_greedy=uniforms is None),
        "drafts": strided(drafts if row_count > 1 else None),
        "row_count": row_count,
        "vocabulary": vocabulary,
        "ROWS": power_of_two_above(row_count),
        "SLICES": power_of_two_above(slice_count),
        "WIDTH": width,
        **pdl_options(device_info(logits.device)),
    }
    if uniforms is None:
        launch(greedy.match_drafts, batch, logits.device, **arguments)
        return
    draft_logits = draft_logits if row_count > 1 else None
    arguments |= {
        "masses": empty(logits, (batch, 2, arguments["SLICES"]), torch.float32),
        "draft_summary": None if draft_logits is None else _summarize(draft_logits, is_greedy=False),
        "logits": strided(logits),
        "draft_logits": strided(draft_logits),
        "uniforms": strided(uniforms),
    }
    launch(sampling.sample_drafts, batch * slice_count, logits.device, weighs=1, **arguments)
    launch(sampling.sample_drafts, batch, logits.device, weighs=0, **arguments)


def _summarize(logits: Tensor, is_greedy: bool) -> Any:
    batch, row_count, vocabulary = logits.shape
    width = config.slice_width(vocabulary)
    slice_count = ceil_div(vocabulary, width)
    summary = strided(empty(logits, (batch, row_count, 2, slice_count), torch.float32))
    launch(
        slices.summarize,
        batch * row_count * slice_count,
        logits.device,
        summary=summary,
        logits=strided(logits),
        row_count=row_count,
        vocabulary=vocabulary,
        GREEDY=is_greedy,
        WIDTH=width,
        **pdl_options(device_info(logits.device)),
    )
    return summary
