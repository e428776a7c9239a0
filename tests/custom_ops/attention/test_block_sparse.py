"""Block-sparse attention against SDPA under a mask that is built block by block."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

from opweld.custom_ops.attention.block_sparse import config
from opweld.custom_ops.cases import CASES
from opweld.testing.accuracy import assert_accurate, poisoned_allocations

blitz = torch.ops.opweld.blitz_sparse_attention
SCALE, PADDING = 0.125, 0xFFFF


def operands(device, batch, heads, kv_heads, q_len, k_len, size=16):
    shapes = ((heads, q_len), (kv_heads, k_len), (kv_heads, k_len))
    return [
        torch.randn(batch, length, count, size).to(device, torch.bfloat16).transpose(1, 2) for count, length in shapes
    ]


def random_sabi(device, *shape, kept):
    sabi = torch.rand(shape).argsort(-1)
    sabi[..., kept:] = PADDING
    return sabi.to(torch.uint16).to(device)


def mask_of(sabi, q_len, k_len, block_shape=(128, 128)):
    (rows, columns), lists = block_shape, sabi.tolist()
    mask = torch.zeros(*sabi.shape[:2], q_len, k_len, dtype=torch.bool)
    for batch, head, row in itertools.product(*map(range, sabi.shape[:3])):
        for block in lists[batch][head][row]:
            mask[batch, head, row * rows : (row + 1) * rows, block * columns : (block + 1) * columns] = True
    return mask.to(sabi.device)


def assert_matches_sdpa(out, q, k, v, mask):
    def attend(*inputs):
        result = F.scaled_dot_product_attention(*inputs, mask, scale=SCALE, enable_gqa=True)
        return result.where(mask.any(-1, keepdim=True), 0)

    assert_accurate("out", out, attend(q, k, v), lambda: attend(q.double(), k.double(), v.double()))


@pytest.mark.parametrize("block_shape", [(128, 128), (128, 512), (256, 1024), (512, 256), (1024, 128)], ids=str)
def test_block_shapes(block_shape, device):
    q_len, k_len = block_shape[0] + 9, 2 * block_shape[1] + 70
    q, k, v = operands(device, 1, 1, 1, q_len, k_len)
    sabi = torch.tensor([[[[2, 0, PADDING], [1, PADDING, PADDING]]]], dtype=torch.uint16, device=device)
    out, lse = blitz(q, k, v, sabi, SCALE, block_shape=block_shape)
    assert_matches_sdpa(out, q, k, v, mask_of(sabi, q_len, k_len, block_shape))
    assert lse.numel() == 0


@pytest.mark.parametrize("masked", [False, True])
def test_a_ragged_batch_never_reads_its_padding(masked, device):
    q, k, v = operands(device, 3, 2, 1, 140, 384, size=128)
    sabi, hidden = random_sabi(device, 3, 2, 2, 3, kept=2), torch.rand(140, 384).to(device) > 0.5
    q_lengths, k_lengths = torch.tensor([[140, 77, 130], [300, 256, 0]], device=device)
    rows = torch.arange(140, device=device)[:, None] < q_lengths.view(3, 1, 1, 1)
    columns = torch.arange(384, device=device) < k_lengths.view(3, 1, 1, 1)
    mask = mask_of(sabi, 140, 384) & rows & columns & ~(hidden & masked)
    padded = (q.where(rows, torch.nan), k.where(columns.mT, torch.nan), v.where(columns.mT, torch.nan))
    with poisoned_allocations():
        out, lse = blitz(*padded, sabi, SCALE, q_lengths, k_lengths, None, True, hidden if masked else None)
    assert_matches_sdpa(out, q, k, v, mask)
    torch.testing.assert_close(lse, (q.double() @ k.double().mT * SCALE).where(mask, -torch.inf).logsumexp(-1).float())


def test_a_row_is_a_set(device, monkeypatch):
    monkeypatch.setattr(config, "listing_step", lambda blocks: 2)
    q, k, v = operands(device, 1, 1, 1, 5, 600)

    def attend(row, dtype):
        return blitz(q, k, v, torch.tensor([[[row]]], dtype=dtype, device=device), SCALE, softmax_lse_flag=True)

    expected = attend([0, 3, 4], torch.uint16)
    assert_matches_sdpa(expected[0], q, k, v, mask_of(torch.tensor([[[[0, 3, 4]]]], device=device), 5, 600))
    for row, dtype in (([4, -1, 0, 3, 0], torch.int16), ([5, 3, 2**31 - 1, 4, -(2**31), 0], torch.int32)):
        torch.testing.assert_close(attend(row, dtype), expected, rtol=0, atol=0)
    for row in ([PADDING], []):
        out, lse = attend(row, torch.uint16)
        assert not out.any() and (lse == -torch.inf).all()


def test_dense_without_sabi(device):
    q, k, v = operands(device, 2, 2, 2, 20, 200)
    assert_matches_sdpa(blitz(q, k, v, None, SCALE)[0], q, k, v, torch.ones(20, 200, dtype=torch.bool, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("workload", CASES["blitz_sparse_attention"].workloads)
def test_rows_of_the_workloads(workload):
    arguments = CASES["blitz_sparse_attention"].workloads[workload](torch.device("cuda")) | {"scale_value": SCALE}
    q, k, v, sabi, block_shape = map(arguments.get, ("query", "key", "value", "sabi", "block_shape"))
    out, _ = blitz(**arguments)
    for row in (0, sabi.shape[2] // 2, sabi.shape[2] - 1):
        queries, result = (x[:, :, row * 128 : (row + 1) * 128] for x in (q, out))
        mask = mask_of(sabi[:, :, row : row + 1], queries.shape[2], k.shape[2], block_shape)
        assert_matches_sdpa(result, queries, k, v, mask)


REFUSALS = {
    "block_shape is [64, 128], but must be two sizes out of": {"block_shape": [64, 128]},
    "sabi is torch.float32": {"sabi": torch.ones(2, 4, 2, 1)},
    "sabi is of shape [2, 4, 1, 1], but must be of shape [batch or 1, heads or 1, 2,": {
        "sabi": torch.ones(2, 4, 1, 1).int()
    },
    "must be broadcastable to 2 x 4 heads": {"sabi": torch.ones(2, 2, 2, 1).int()},
    "wide enough to number 32768 key blocks": {"sabi": torch.ones(2, 4, 2, 1).short()}
    | dict.fromkeys(("key", "value"), torch.ones(8).expand(2, 2, 2**22, 8)),
    "key's head count is 3": dict.fromkeys(("key", "value"), torch.ones(2, 3, 9, 8)),
    "actual_seq_lengths_kv is of shape [3]": {"actual_seq_lengths_kv": torch.ones(3).int()},
    "atten_mask is of shape [2, 130, 9], but must be 2-D or 4-D": {"atten_mask": torch.ones(2, 130, 9).bool()},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    arguments = {"query": torch.ones(2, 4, 130, 8), "key": torch.ones(2, 2, 9, 8), "value": torch.ones(2, 2, 9, 8)}
    with pytest.raises(TypeError if " is torch." in message else ValueError, match=re.escape(message)):
        blitz(**arguments | REFUSALS[message])
