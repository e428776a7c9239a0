"""Attention over shared keys and values against transformers, its plans, and its FP8 rows."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import eager_attention_forward

from opweld.custom_ops.attention.sparse import config, fp8_reference, reference
from opweld.custom_ops.attention.sparse.plan import MAX_ITEMS
from opweld.custom_ops.cases import CASES
from opweld.testing.accuracy import assert_accurate, assert_meets_contract, in_float64, poisoned_allocations

ops = torch.ops.opweld


def ragged(device, lengths=(700, 3, 0, 130), heads=4, size=32, dtype=torch.float32):
    """One query for each sequence, over a window and every entry."""
    q, window, entries = (
        torch.randn(len(lengths), *shape, size).to(device, dtype)
        for shape in ((1, heads), (max(lengths), 1), (max(lengths) // 2, 1))
    )
    arguments = {"q": q, "ori_kv": window, "cmp_kv": entries, "sinks": torch.randn(heads).to(device), "cmp_ratio": 2}
    return arguments | {"seqused_kv": torch.tensor(lengths, device=device)}


@pytest.mark.parametrize("mode", ["window", "all", "listed"])
def test_agrees_with_transformers(mode, randn, device):
    length, ratio, window = 13, 4, 5
    q, kv, entries, sinks = (
        randn(*shape, grad=False) for shape in ((1, length, 3, 16), (1, length, 1, 16), (1, 3, 1, 16), (3,))
    )
    position, entry = torch.arange(length, device=device)[:, None], torch.arange(3, device=device)
    seen = (entry < (position + 1) // ratio) & (mode != "window")
    indices = torch.tensor([[2, -1, 0]], device=device).expand(1, length, 1, 3) if mode == "listed" else None
    if mode == "listed":
        seen &= entry != 1
    visible = torch.cat([(position >= position.T) & (position - window < position.T), seen], 1)
    module = SimpleNamespace(num_key_value_groups=3, sinks=sinks, training=False)
    keys = torch.cat([kv, entries], 1).transpose(1, 2)
    expected, _ = eager_attention_forward(module, q.transpose(1, 2), keys, keys, visible.float().log(), 0.25)
    compressed = (None if mode == "window" else entries, indices)
    actual = ops.sparse_attn_sharedkv(q, kv, *compressed, sinks=sinks, cmp_ratio=ratio, ori_win_left=window - 1)
    torch.testing.assert_close(actual, expected)


def test_backward_in_chunks_sums_the_uses_of_a_row(randn, device, monkeypatch):
    monkeypatch.setattr(config, "backward_chunk", lambda *sizes: 4)
    shapes = {"q": (1, 11, 3, 16), "ori_kv": (1, 11, 1, 16), "cmp_kv": (1, 5, 1, 16), "sinks": (3,)}
    arguments = {name: randn(*shape, grad=False) for name, shape in shapes.items()}
    lists = {"cmp_sparse_indices": torch.randint(-1, 3, (1, 11, 1, 9), device=device), "cmp_ratio": 2}
    assert_meets_contract(CASES["sparse_attn_sharedkv"], arguments | lists | {"ori_win_left": 3})


def test_pages_behind_the_window_and_rows_past_the_length_are_never_read(randn, device):
    q, kv, length = randn(1, 1, 2, 16, grad=False), randn(1, 64, 1, 16, grad=False), torch.tensor([41], device=device)
    expected = ops.sparse_attn_sharedkv(q, kv, seqused_kv=length, ori_win_left=7)
    kv[:, :33] = kv[:, 41:] = torch.nan
    table = torch.tensor([[-1, 10**9, 2, 3]], device=device)
    actual = ops.sparse_attn_sharedkv(
        q, kv.view(4, 16, 1, 16), ori_block_table=table, seqused_kv=length, ori_win_left=7
    )
    assert torch.equal(actual, expected)


def test_a_plan_balances_a_ragged_batch(device):
    lengths = torch.tensor([131072, *[1024] * 63], device=device)
    plan = ops.sparse_attn_sharedkv_metadata(lengths, 64, 64, cmp_ratio=4)
    splits, items = plan[MAX_ITEMS : MAX_ITEMS + 64] >> 10, int(plan[-1]) >> 10
    blocks = 2 + lengths // 4 // 64
    assert splits.sum() <= items
    assert (blocks / splits).max() <= 1.25 * blocks.sum() / items


@pytest.mark.parametrize("made_for", ["these lengths", "other lengths", "another batch", "nothing"])
def test_no_plan_changes_the_result(made_for, device):
    arguments = ragged(device)
    lengths = {"other lengths": arguments["seqused_kv"].roll(2), "another batch": arguments["seqused_kv"][:3]}
    lengths = lengths.get(made_for, arguments["seqused_kv"])
    plan = ops.sparse_attn_sharedkv_metadata(lengths, len(lengths), 4, cmp_ratio=2) * (made_for != "nothing")
    with poisoned_allocations():
        actual = ops.sparse_attn_sharedkv(**arguments, metadata=plan)
    torch.testing.assert_close(actual, reference.sparse_attn_sharedkv(**arguments))


def test_the_bytes_of_an_fp8_row(device):
    x = torch.zeros(2, 512, device=device)
    x[0, [0, 1, 64, 65, 128, 511]] = torch.tensor([448.0, -1.0, 449.0, 3.0, torch.inf, 1.5], device=device)
    cache = torch.full((1, 2, 1, 640), 7, dtype=torch.uint8, device=device)
    ops.kv_compress_epilog(x, cache.view(torch.float8_e4m3fn), torch.tensor([1, -1], device=device))
    skipped, row = cache[0, :, 0].tolist()
    assert set(skipped + row[583:]) == {7}
    assert row[126:130] + row[192:194] == [0xC0, 0x3F, 0x7E, 0xB8, 0x76, 0x3C]
    # 2^0, 2^1, not finite, and for groups of zeros 2^ceil(log2(1e-4 / 448))
    assert row[576:583] == [127, 128, 255, 105, 105, 105, 105]
    assert fp8_reference.decode(cache[0, 1, 0])[128:192].isnan().all()


def test_fp8_rows_give_what_their_decoded_values_give(device):
    arguments = ragged(device, (20, 5), size=512, dtype=torch.bfloat16)
    encoded, decoded = {}, {}
    for name in ("ori_kv", "cmp_kv"):
        rows = arguments[name]
        encoded[name] = rows.new_zeros(*rows.shape[:3], 640, dtype=torch.float8_e4m3fn)
        ops.kv_compress_epilog(
            rows, encoded[name], torch.arange(rows.numel() // 512, device=device).view(rows.shape[:3])
        )
        decoded[name] = fp8_reference.decode(encoded[name].view(torch.uint8))
        assert (decoded[name] - rows).norm() < 0.03 * rows.norm()
    actual = ops.kv_quant_sparse_attn_sharedkv(**arguments | encoded)
    torch.testing.assert_close(actual, ops.sparse_attn_sharedkv(**arguments | decoded))


def test_float16s_largest_numbers_come_back_finite_from_fp8_rows(device):
    row = torch.ones(1, 1, 1, 512, dtype=torch.float16, device=device)
    row[..., 0], row[..., -1] = 65_000, -65_504
    cache = row.new_zeros(1, 1, 1, 640, dtype=torch.uint8)
    ops.kv_compress_epilog(row, cache, torch.zeros(1, 1, 1, dtype=torch.int64, device=device))
    for attend in (ops.kv_quant_sparse_attn_sharedkv, reference.sparse_attn_sharedkv):
        assert attend(torch.zeros_like(row), cache).flatten()[[0, 1, -1]].tolist() == [65_504, 1, -65_504]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("sparse_attn_sharedkv", "decode-b128-top512"),
        ("sparse_attn_sharedkv", "ragged-r128"),
        ("kv_quant_sparse_attn_sharedkv", "decode-b128-top512"),
        ("mla_decode", "b64-4096"),
    ],
)
def test_the_hopper_kernel_at_full_size(name, workload):
    """The interpreter cannot run it, and a race between its warpgroups needs a full GPU to show."""
    case = CASES[name]
    arguments = case.workloads[workload](torch.device("cuda"))
    first, *later = (case.op(**arguments) for _ in range(20))
    torch.testing.assert_close(later, [first] * 19, rtol=0, atol=0)
    results = (first, case.reference(**arguments), case.reference(**in_float64(arguments)))
    assert_accurate(name, *(result[0] if isinstance(result, tuple) else result for result in results))


@pytest.mark.gpu
def test_rows_past_2_to_the_31_elements():
    cache = torch.empty(65537, 64, 1, 512, dtype=torch.bfloat16, device="cuda")
    q, last = torch.randn_like(cache[:1, :, 0])[None], cache[-1:].normal_()
    actual = ops.sparse_attn_sharedkv(q, cache, ori_block_table=torch.tensor([[65536]], device="cuda"))
    assert torch.equal(actual, ops.sparse_attn_sharedkv(q, last))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cmp_kv": None, "cmp_sparse_indices": torch.zeros(4, 1, 1, 2, dtype=torch.int32)}, "cmp_kv is None"),
        ({"ori_kv": torch.zeros(4, 8, 2, 32)}, r"ori_kv .* must be of shape \[4, page size, 1, 32\]"),
        ({"cmp_ratio": 0}, "cmp_ratio is 0"),
        ({"cu_seqlens_q": torch.tensor([0, 4])}, r"q .* must be of shape \[packed tokens, heads, head size\]"),
        ({"metadata": torch.zeros(8, dtype=torch.int32)}, r"metadata .* must be of shape \[1024\]"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        ops.sparse_attn_sharedkv(**ragged("cpu") | change)
