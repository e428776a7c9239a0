"""MLA after a shared prefix against transformers' DeepseekV3Attention."""

import re

import pytest
import torch
import torch.nn.functional as F
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from opweld.custom_ops.attention.typhoon import paged
from opweld.custom_ops.attention.typhoon.cases import EXPANDED, LATENT
from opweld.custom_ops.cases import CASES
from opweld.testing.accuracy import assert_meets_contract, poisoned_allocations

typhoon = torch.ops.opweld.typhoon_mla
HEADS, CAPACITY, PAGE = 2, 80, 16


@torch.no_grad()
def decode_step(shared, own, device):
    """The op's arguments, with NaN wherever a cache is unused, and the module's result."""
    sizes = {"hidden_size": 32, "q_lora_rank": None, "kv_lora_rank": 32, "rope_interleave": False}
    config = DeepseekV3Config(
        num_attention_heads=HEADS, num_key_value_heads=HEADS, attn_implementation="eager", **sizes
    )
    module, rotary = deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RotaryEmbedding(config)
    module.o_proj = torch.nn.Identity()
    prefix, steps = torch.randn(1, shared, 32), []
    for length in own:
        x = torch.cat((prefix, torch.randn(1, length, 32)), 1)
        angles = rotary(x, torch.arange(shared + length)[None])
        q_nope, q_rope = module.q_proj(x).view(1, -1, HEADS, 192).transpose(1, 2).split((128, 64), -1)
        latent, pe = module.kv_a_proj_with_mqa(x)[:, None].split((32, 64), -1)
        latent, (q_rope, pe) = module.kv_a_layernorm(latent), deepseek.apply_rotary_pos_emb(q_rope, pe, *angles)
        q = torch.cat((q_nope, q_rope), -1)[0, :, -1]
        steps.append((q, latent[0, 0], pe[0, 0], module(x, angles, None)[0][0, -1].view(HEADS, 128)))
    queries, latents, pes, expected = zip(*steps, strict=True)

    def padded(rows, length):
        return F.pad(rows, (0, 0, 0, length - rows.shape[-2]), value=torch.nan)

    latent = [padded(rows[0][:shared], CAPACITY) for rows in (latents, pes)]
    weights = module.kv_b_proj.weight.detach().view(HEADS, 256, 32).chunk(2, 1)
    keys, values = module.kv_b_proj(latent[0]).view(CAPACITY, HEADS, 256).chunk(2, -1)
    pages = [torch.stack([padded(x[shared:], PAGE) for x in rows]).flip(0)[:, :, None] for rows in (latents, pes)]
    tensors = {
        "q": torch.stack(queries),
        "naive_k_cache": torch.cat((keys, latent[1][:, None].expand(-1, HEADS, -1)), -1),
        "naive_v_cache": values,
        "kv_seqlens": torch.tensor([shared, *own]),
        "block_table": torch.arange(len(own)).flip(0)[:, None],
    }
    names = ("absorb_kv_cache", "absorb_pe_cache", "wkv_b1", "wkv_b2", *LATENT)
    tensors |= zip(names, (*pages, *weights, *latent), strict=True)
    arguments = {name: tensor.to(device) for name, tensor in tensors.items()}
    return arguments | {"softmax_scale": module.scaling}, torch.stack(expected).to(device)


@pytest.mark.parametrize("dropped", [EXPANDED, LATENT], ids=["latent", "expanded"])
@pytest.mark.parametrize(("shared", "own"), [(70, (1, 16, 0)), (0, (5, 9))], ids=str)
def test_both_forms_match_transformers(shared, own, dropped, device):
    arguments, expected = decode_step(shared, own, device)
    with poisoned_allocations():
        torch.testing.assert_close(typhoon(**arguments | dict.fromkeys(dropped)), expected)


@pytest.mark.parametrize(("least", "unread"), [(2, LATENT), (3, EXPANDED)])
def test_the_batch_size_chooses_the_form(least, unread, device, monkeypatch):
    monkeypatch.setattr("opweld.custom_ops.attention.typhoon.config.LEAST_EXPANDED_BATCH", least)
    arguments, expected = decode_step(7, (2, 3), device)
    torch.testing.assert_close(typhoon(**arguments | {name: arguments[name] * torch.nan for name in unread}), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", CASES["typhoon_mla"].workloads)
def test_the_workloads_with_a_shorter_prefix(workload):
    arguments = CASES["typhoon_mla"].workloads[workload](torch.device("cuda"))
    arguments["kv_seqlens"][0] = 1000
    assert_meets_contract(
        CASES["typhoon_mla"], arguments | {name: arguments[name][:1100] for name in EXPANDED + LATENT}
    )


def packed_step(device):
    """Two sequences that decode after one prefix, one that has another, two chunks of prompts, and a row of padding."""
    torch.manual_seed(0)
    tables, counts, lengths = (
        ([0, 1, 2], [0, 1, 3], [4, 1, 5], [0, 1, 6, 7], [8, 9]),
        (1, 1, 1, 5, 6),
        (9, 12, 10, 14, 6),
    )
    caches = [torch.full((10, 1, 4, size), torch.nan) for size in (32, 8)]
    for cache in caches:
        for table, length in zip(tables, lengths, strict=True):
            for position in range(length):
                cache[table[position // 4], 0, position % 4].normal_()
    totals = [torch.tensor([0, *each]).cumsum(0) for each in (counts, map(len, tables))]
    places = (
        totals[0],
        torch.tensor(lengths),
        torch.tensor([page for table in tables for page in table]),
        totals[1][:-1],
    )
    return [x.to(device) for x in (torch.randn(15, 3, 24), *caches, *torch.randn(2, 3, 16, 32) / 6, *places)]


@pytest.mark.parametrize(
    ("max_expanded", "prefix_pages", "latents_read"),
    [
        (0, 0, [9, 12, 10, 10, 11, 12, 13, 14, 1, 2, 3, 4, 5, 6, 0]),
        (19, 0, [9, 12, 10, *[0] * 5, 1, 2, 3, 4, 5, 6, 0]),
        (20, 2, [1, 4, 10, *[0] * 12]),
    ],
)
def test_paged_keys_are_expanded_as_told(max_expanded, prefix_pages, latents_read, device, monkeypatch):
    read, attend = [], paged._attend_to_latents
    monkeypatch.setattr(paged, "_attend_to_latents", lambda *given: read.append(given[3][3].tolist()) or attend(*given))
    monkeypatch.setattr("opweld.custom_ops.attention.typhoon.config.MOST_EXPANDED", 40)  # two heads, and then one
    arguments = packed_step(device)
    with poisoned_allocations():
        actual = torch.ops.opweld.paged_mla(*arguments, 0.2, max_expanded, 5, prefix_pages)
    torch.testing.assert_close(actual, CASES["paged_mla"].reference(*arguments, 0.2))
    assert read == [latents_read]


def test_the_first_rows_of_a_long_step_launch_apart(device, monkeypatch):
    monkeypatch.setattr("opweld.custom_ops.attention.typhoon.config.MAX_TOKENS", 16)
    q, *layer, cu_seqlens, lengths, pages, offsets = packed_step(device)
    arguments = (F.pad(q, (0, 0, 0, 0, 6, 0)), *layer, cu_seqlens + 6, lengths, pages, offsets, 0.2)
    assert len(paged.config.rows_of_launches(len(arguments[0]), len(lengths))) == 2
    with poisoned_allocations():
        actual = torch.ops.opweld.paged_mla(*arguments)
    torch.testing.assert_close(actual, CASES["paged_mla"].reference(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("workload", CASES["paged_mla"].workloads)
def test_a_paged_step_at_deepseeks_sizes(workload):
    sizes = {"sequences": [(1, 1100)] * 70 + [(300, 1500), (200, 1224)], "prefix": 1024}
    assert_meets_contract(CASES["paged_mla"], CASES["paged_mla"].workloads[workload](torch.device("cuda"), **sizes))


REFUSALS = {
    "naive_k_cache is None, but must be given unless prefix_kv_cache is": dict.fromkeys(EXPANDED + LATENT),
    "prefix_pe_cache is None, but must be given along with prefix_kv_cache": {"prefix_pe_cache": None},
    "prefix_kv_cache is of shape [9, 32], but must be of shape [80, 32]": {"prefix_kv_cache": torch.ones(9, 32)},
    "kv_seqlens is of shape [1], but must be of shape [2]": {"kv_seqlens": torch.ones(1).int()},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        typhoon(**decode_step(1, (1,), "cpu")[0] | REFUSALS[message])
