"""Block-sparse attention in plain torch: dense attention under the mask that the blocks stand for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.fake_impls.block_sparse import block_sizes, count_blocks
from opweld.fake_impls.checks import accumulator_dtype


def blitz_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sabi: Tensor | None = None,
    scale_value: float = 1.0,
    actual_seq_lengths: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    softmax_lse_flag: bool = False,
    atten_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (_, heads, q_len, _), (_, kv_heads, k_len, _) = query.shape, key.shape
    rows, columns = (torch.arange(length, device=query.device) for length in (q_len, k_len))
    visible = torch.ones((), dtype=torch.bool, device=query.device) if atten_mask is None else ~atten_mask
    if sabi is not None:
        (q_block, k_block), (_, k_blocks) = block_sizes(block_shape), count_blocks(q_len, k_len, block_shape)
        visible = visible & kept_blocks(sabi, k_blocks)[:, :, rows[:, None] // q_block, columns // k_block]
    if actual_seq_lengths is not None:
        visible = visible & (rows[:, None] < actual_seq_lengths[:, None, None, None])
    if actual_seq_lengths_kv is not None:
        present = columns < actual_seq_lengths_kv[:, None, None, None]
        visible, value = visible & present, value.where(present.mT, 0)
    key, value = (x.repeat_interleave(heads // kv_heads, 1) for x in (key, value))
    out, lse = masked_attention(query, key, value, visible, scale_value)
    return out, lse if softmax_lse_flag else lse.new_empty(0)


def kept_blocks(sabi: Tensor, k_blocks: int) -> Tensor:
    """For each row of `sabi`, whether it lists each key block."""
    listed = sabi.long()
    listed = listed.where((listed >= 0) & (listed < k_blocks), k_blocks)
    kept = torch.zeros((*sabi.shape[:3], k_blocks + 1), dtype=torch.bool, device=sabi.device)
    return kept.scatter(3, listed, True)[..., :k_blocks]


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp: zero and -inf in a row that sees no key."""
    scores = ((q @ k.mT).to(accumulator_dtype(q)) * scale).where(visible, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    return scores.softmax(-1).where(lse != -math.inf, 0).to(v.dtype) @ v, lse.squeeze(-1)
