"""fused_infer_attention_score, against attention written out for each sequence."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import ones

from opweld import fused_infer_attention_score as infer
from tests.custom_ops.attention.oracle import assert_matches, attend, in_each_dtype

HEADS, KEY_HEADS, SIZE, ROPE, PAGE = 4, 2, 48, 16, 16
TABLE = [[3, 0], [1, 2]]

# From [B, S, N, D], and for the packed layouts from [T, N, D].
ARRANGE = {
    "BSND": lambda x: x,
    "BSH": lambda x: x.flatten(2),
    "BNSD": lambda x: x.transpose(1, 2),
    "NBSD": lambda x: x.permute(2, 0, 1, 3),
    "TND": lambda x: x,
    "NTD": lambda x: x.transpose(0, 1),
}


def as_pages(x, form):
    """[2, 32, N, D] in the pages that TABLE names."""
    pages = x.reshape(4, PAGE, *x.shape[2:])[torch.tensor(TABLE).flatten().argsort()]
    return ARRANGE[form](pages)


def band_of(case):
    """The oracle's arguments for the case's mode."""
    mode, (before, after) = case.get("mode", 0), case.get("reach", (-1, -1))
    return {"causal": mode in (2, 3), "top_left": mode < 3, "window": (before, after)}


CASES = {
    "defaults": {"layout": "BSH", "queries": 5},
    "prompt": {"layout": "BNSD", "queries": 20, "mode": 2, "rope": True, "template": True},
    "prompt_band": {"layout": "BSND", "queries": 20, "mode": 4, "reach": (6, 2), "k_lens": [32, 32]},
    "prompt_mask": {"layout": "BNSD_BSND", "queries": 20, "mask": (24, 40), "reach": (9, 3), "bias": 1},
    "mask_by_sequence": {"layout": "BSH_NBSD", "queries": 3, "mode": 1, "mask": (2, 3, 32), "k_lens": [7]},
    "decode_mask": {"layout": "BSND_NBSD", "queries": 1, "mask": (2, 32)},
    "ragged": {"layout": "BNSD_NBSD", "queries": 6, "mode": 3, "q_lens": [6, 2], "k_lens": [4, 30], "bias": 2},
    "ragged_top_left": {"layout": "BSH", "queries": 6, "mode": 2, "q_lens": [3, 5, 0], "k_lens": [9, 2, 0],
                        "tensors": True},
    "decode_pages": {"layout": "BSH", "queries": 1, "pages": "BSH", "k_lens": [19, 5], "rope": True,
                     "mask": (2, 1, 1, 32)},
    "pages_heads_first": {"layout": "BNSD", "queries": 2, "pages": "BNSD", "k_lens": [32, 17], "mode": 4,
                          "reach": (5, 0)},
    "packed": {"layout": "TND", "queries": 20, "q_lens": [20, 3], "k_lens": [25, 2], "mode": 3, "rope": True},
    "packed_top_left": {"layout": "NTD_TND", "queries": 5, "q_lens": [2, 5], "k_lens": [9, 3], "mode": 2,
                        "tensors": True},
    "packed_pages": {"layout": "TND_NTD", "queries": 4, "q_lens": [1, 4], "k_lens": [20, 9], "mode": 3,
                     "pages": "BSH", "rope": True},
    "packed_pages_on_device": {"layout": "NTD", "queries": 4, "q_lens": [4, 2], "k_lens": [3, 31], "mode": 2,
                               "pages": "BNSD", "tensors": True},
}  # fmt: skip


def call_and_oracle(case, device, function=infer):
    """Both take q, k and v as [B, S, N, D], with the RoPE channels at the end of q and k."""
    layouts, q_len, is_packed = case["layout"].split("_"), case["queries"], "T" in case["layout"]
    q_lens, k_lens = ((case.get(name, [full]) * 2)[:2] for name, full in (("q_lens", q_len), ("k_lens", 32)))
    hidden = torch.rand(case["mask"], device=device) < 0.4 if "mask" in case else None
    bias = torch.randn(case["bias"], HEADS, q_len, 32, device=device) if "bias" in case else None

    options = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "input_layout": case["layout"], "scale": 0.15}
    options |= {"sparse_mode": case.get("mode", 0), "pse_shift": bias, "softmax_lse_flag": True}
    options |= dict(zip(("pre_tokens", "next_tokens"), case.get("reach", ()), strict=False))
    if hidden is not None:
        options["atten_mask"] = hidden if "bias" in case else hidden.to(torch.uint8)
    if "template" in case:
        options["atten_mask"] = ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
    if "pages" in case:
        options |= {"block_table": torch.tensor(TABLE, dtype=torch.int32, device=device), "block_size": PAGE}
    for name, key, runs in (
        ("actual_seq_lengths", "q_lens", is_packed),
        ("actual_seq_lengths_kv", "k_lens", is_packed and "pages" not in case),
    ):
        if key in case:
            lengths = list(itertools.accumulate(case[key])) if runs else case[key]
            options[name] = torch.tensor(lengths, device=device) if "tensors" in case else lengths

    def arranged(x, lengths):
        return ARRANGE[layouts[0]](torch.cat([x[b, : lengths[b]] for b in range(2)]) if is_packed else x)

    def key_side(x):
        return as_pages(x, case["pages"]) if "pages" in case else arranged(x, k_lens)

    def call(q, k, v):
        ropes = (
            {"query_rope": arranged(q[..., SIZE:], q_lens), "key_rope": key_side(k[..., SIZE:])}
            if "rope" in case
            else {}
        )
        results = function(arranged(q[..., :SIZE], q_lens), key_side(k[..., :SIZE]), key_side(v), **ropes, **options)
        assert all(result.is_contiguous() for result in results)
        return results

    def oracle(q, k, v):
        added = torch.zeros(2, HEADS, q_len, 32, device=device) + (0 if bias is None else bias)
        if hidden is not None:
            by_sequence = hidden[None, None] if hidden.dim() == 2 and q_len > 1 else hidden.view(2, 1, q_len, -1)
            added = added.masked_fill(by_sequence[..., :q_len, :32], -math.inf)
        each = [
            attend(q[b, :rows], k[b, :keys], v[b, :keys], 0.15, bias=added[b, :, :rows, :keys], **band_of(case))
            for b, (rows, keys) in enumerate(zip(q_lens, k_lens, strict=True))
        ]
        if is_packed:
            out, lse = torch.cat([out for out, _ in each]), torch.cat([lse.T for _, lse in each])
        else:
            out = torch.stack([F.pad(out, (0, 0, 0, 0, 0, q_len - len(out))) for out, _ in each])
            lse = torch.stack([F.pad(lse, (0, q_len - lse.shape[1]), value=math.inf) for _, lse in each])
        return ARRANGE[layouts[-1]](out), lse[..., None]

    return call, oracle


def operands_of(case, dtype, randn):
    size = SIZE + ROPE * ("rope" in case)
    shapes = ((case["queries"], HEADS, size), (32, KEY_HEADS, size), (32, KEY_HEADS, SIZE))
    return [randn(2, *shape, dtype=dtype, grad=False) for shape in shapes]


@in_each_dtype(CASES, on_kernels=["prompt", "decode_pages", "packed"])
def test_layouts_masks_lengths_and_pages(case, dtype, randn, device):
    assert_matches(*call_and_oracle(case, device), operands_of(case, dtype, randn))


@pytest.mark.parametrize("name", ["prompt_mask", "ragged", "packed_pages"])
def test_compiles_to_one_graph(name, randn, device):
    compiled = torch.compile(infer, fullgraph=True, backend="eager", dynamic=False)
    assert_matches(*call_and_oracle(CASES[name], device, compiled), operands_of(CASES[name], torch.float64, randn))


def test_by_default_there_is_one_head_no_scale_and_no_log_sum_exp(randn):
    q, k, v = (randn(1, 3, 8, dtype=torch.float64, grad=False) for _ in "qkv")
    out, lse = infer(q, k, v, pre_tokens=65535, next_tokens=65535, antiquant_mode=0, antiquant_scale=None)
    torch.testing.assert_close(out, (q @ k.mT).softmax(-1) @ v)
    assert lse.tolist() == [0]


X, MASK, PAGES = ones(2, 4, 8), ones(4, 4, dtype=torch.bool), torch.zeros(2, 1, dtype=torch.int32)
PACKED = {"input_layout": "TND", "num_heads": 4, "actual_seq_lengths": [2], "actual_seq_lengths_kv": [2]}

REFUSALS = {
    "antiquant_scale is given, but must be left out, since quantisation is not": {"antiquant_scale": X},
    "key_antiquant_mode is given": {"key_antiquant_mode": 1},
    "kv_padding_size is given, but must be left out, since left padding is not": {"kv_padding_size": X},
    "key_shared_prefix is given, but must be left out, since a shared prefix is not": {"key_shared_prefix": X},
    "input_layout is 'SH', but must be 'BSH' or": {"input_layout": "SH"},
    "query is of shape [2, 4, 8], but must be of shape [T, 1, D]": {"input_layout": "TND"},
    "query's last size is 8, but must be a multiple of its 3 heads": {"num_heads": 3},
    "num_heads is 0": {"num_heads": 0},
    "num_key_value_heads is 4, but must be 0 or a divisor of num_heads, 2": {"num_heads": 2, "num_key_value_heads": 4},
    "key is not a tensor": {"key": [X, X]},
    "inner_precise is 4": {"inner_precise": 4},
    "sparse_mode is 5, but must be from 0 to 4": {"sparse_mode": 5},
    "atten_mask is None, but must be given in sparse_mode 1": {"sparse_mode": 1},
    "atten_mask is of shape [4, 4], but must be None or the 2048 x 2048 template": {
        "sparse_mode": 3,
        "atten_mask": MASK,
    },
    "atten_mask is read as [1, 1, 4, 3]": {"atten_mask": MASK[:, :3]},
    "next_tokens is 0, but must be left out": {"next_tokens": 0},
    "pre_tokens is 2, but must be left out": {"sparse_mode": 3, "pre_tokens": 2},
    "pre_tokens is -1, but must be 0 or more": {"sparse_mode": 4, "pre_tokens": -1},
    "an entry of actual_seq_lengths_kv is 5, but must be from 0 to 4": {"actual_seq_lengths_kv": [1, 5]},
    "the length of actual_seq_lengths is 0": {"actual_seq_lengths": []},
    "actual_seq_lengths_kv is None, but must be given along with a block_table": {"block_table": PAGES},
    "block_size is 16, but must be 0 or key's page size, 4": {"block_table": PAGES, "block_size": 16},
    "one of query_rope and key_rope is None": {"query_rope": X},
    "key_rope, heads first, is of shape [2, 1, 4, 2]": {"query_rope": X, "key_rope": X[..., :2]},
    "actual_seq_lengths is None, but must be given with a packed layout": PACKED | {"actual_seq_lengths": None},
    "a running total in actual_seq_lengths is 1, but must be from 2 to 2": PACKED | {"actual_seq_lengths": [2, 1]},
    "the length of actual_seq_lengths_kv is 1, but must be the batch's 2": PACKED | {"actual_seq_lengths": [1, 2]},
    "atten_mask is given, but must be None with a packed layout": PACKED | {"atten_mask": MASK},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=re.escape(f"fused_infer_attention_score: {message}")):
        infer(**{"query": X, "key": X, "value": X} | REFUSALS[message])


def test_an_unknown_keyword_is_refused_even_as_none():
    with pytest.raises(TypeError, match="no argument named attn_mask"):
        infer(X, X, X, attn_mask=None)
