"""Test and benchmark cases of block-sparse attention."""

from functools import partial

import torch

from opweld.custom_ops.attention.block_sparse import ops
from opweld.custom_ops.attention.block_sparse.reference import kept_blocks
from opweld.custom_ops.attention.flash.cases import SKIPS_HIDDEN_KEYS
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.fake_impls.block_sparse import block_sizes, count_blocks


def _sample(draw: Draw) -> Arguments:
    q_len, k_len = draw.choice((20, 300), (130, 140), (3, 256), (70, 40), (0, 4), (3, 0))
    batch, heads, kv_heads = (1, 1, 1) if q_len > 64 else draw.choice((2, 2, 1), (1, 2, 2), (0, 1, 1))
    head_size, value_size = draw.choice((64, 64), (24, 16), (5, 40), (128, 128))
    block_shape = draw.choice(None, None, [128, 256], [512, 128])
    q_blocks, k_blocks = count_blocks(q_len, k_len, block_shape)
    # Some entries repeat, and some are padding or past the last block.
    sabi = draw.integers((draw.choice(batch, 1), draw.choice(heads, 1), q_blocks, k_blocks + 1), -1, k_blocks)
    mask_shape = draw.choice(None, None, (q_len, k_len), (batch, 1, 1, k_len))
    return {
        "query": draw.floats((batch, heads, q_len, head_size)),
        "key": draw.floats((batch, kv_heads, k_len, head_size)),
        "value": draw.floats((batch, kv_heads, k_len, value_size)),
        "sabi": draw.choice(sabi, sabi.to(torch.int16), None),
        "scale_value": draw.choice(head_size**-0.5, -0.1),
        "actual_seq_lengths": draw.choice(None, draw.integers((batch,), q_len // 2, q_len + 1)),
        "actual_seq_lengths_kv": draw.choice(None, draw.integers((batch,), -1, k_len + 9)),
        "block_shape": block_shape,
        "softmax_lse_flag": draw.choice(True, False),
        "atten_mask": mask_shape and draw.lay_out(draw.floats(mask_shape).cpu() > 0),
    }


def _workload(device: torch.device, heads: int, length: int, k_block: int) -> Arguments:
    """Each block of queries keeps a random tenth of the key blocks."""
    query, key, value = (normal(device, 1, heads, length, 128) for _ in range(3))
    q_blocks, k_blocks = count_blocks(length, length, (128, k_block))
    sabi = torch.rand(1, heads, q_blocks, k_blocks, device=device).argsort(-1).to(torch.int16)
    sabi[..., round(k_blocks / 10) :] = -1
    settings = {"scale_value": 128**-0.5, "block_shape": [128, k_block]}
    return {"query": query, "key": key, "value": value, "sabi": sabi.view(torch.uint16), **settings}


def _cost(arguments: Arguments) -> Cost:
    """Only the pairs in kept blocks are counted."""
    query, key, value, sabi = (arguments.get(name) for name in ("query", "key", "value", "sabi"))
    assert query is not None and key is not None and value is not None
    (batch, heads, q_len, head_size), (_, _, k_len, value_size) = query.shape, value.shape
    pairs = batch * heads * q_len * k_len
    if sabi is not None:
        rows, columns = (
            (length - torch.arange(0, length, block, device=sabi.device)).clamp(max=block)
            for length, block in zip((q_len, k_len), block_sizes(arguments.get("block_shape")), strict=True)
        )
        pairs = int((kept_blocks(sabi, len(columns)).expand(batch, heads, -1, -1) * rows[:, None] * columns).sum())
    written = batch * heads * q_len * value_size * query.element_size()
    return Cost(bytes_of(query, key, value, sabi) + written, 2 * pairs * (head_size + value_size))


CASES = (
    OpCase.of(
        ops.blitz_sparse_attention,
        _sample,
        {
            "118806-128x512": partial(_workload, heads=3, length=118_806, k_block=512),
            "32000-128x128": partial(_workload, heads=12, length=32_000, k_block=128),
            "7680-128x128": partial(_workload, heads=12, length=7680, k_block=128),
        },
        measure=_cost,
        exemptions=(SKIPS_HIDDEN_KEYS,),
    ),
)
