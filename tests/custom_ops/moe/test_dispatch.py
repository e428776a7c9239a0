"""Packing and reducing on one rank: exact layouts, several tiles of tokens, and refusals."""

import re

import pytest
import torch

from opweld.benchmarks.baselines import lineup_of
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.moe.dispatch import cases
from opweld.testing.accuracy import assert_meets_contract

pack, reduce = torch.ops.opweld.moe_pack, torch.ops.opweld.moe_reduce


@pytest.mark.parametrize(
    ("capacity", "tokens", "slots"),
    [(None, [0, 2, 0, 1, 2, -1], [[2, 0], [3, -5], [1, 4]]), (2, [0, 2, 0, 1], [[2, 0], [3, -5], [1, -1]])],
)
def test_a_worked_example(capacity, tokens, slots, device):
    """Experts 0 and 1 are one group, and 2 and 3 the other. Token 1 chose the second twice, and gets one row."""
    x = torch.tensor([[10.0], [11.0], [12.0]], device=device)
    ids = torch.tensor([[3, 0], [2, 3], [1, 2]], device=device)
    rows, routes, actual_slots, counts = pack(x, ids + 0.5, ids, 4, 2, capacity)
    assert rows.flatten().tolist() == [10 + token if token >= 0 else 0 for token in tokens]
    assert routes[:4].tolist() == [[0, 0.5, -1, 0, 0], [1.5, 0, 1, -1, 2], [3.5, 0, 1, -1, 0], [2.5, 3.5, 0, 1, 1]]
    assert (routes[:, -1].tolist(), actual_slots.tolist(), counts.tolist()) == (tokens, slots, [2, 3])
    assert reduce(rows, actual_slots).flatten().tolist() == [20, 11, 12 if capacity else 24]


@pytest.mark.parametrize(("tokens", "groups", "capacity"), [(70, 17, None), (16, 256, 20)])
def test_tokens_in_several_tiles(tokens, groups, capacity, randn, device):
    """The second has a program for each row of padding too, past the last tile."""
    ids = torch.randint(-1, 2 * groups + 1, (tokens, 2), device=device)
    ids[::3, 0], ids[1, 1] = 2 * groups - 1, 2**32
    routed = {"x": randn(tokens, 8), "topk_weights": randn(tokens, 2), "topk_ids": ids}
    assert_meets_contract(
        CASES["moe_pack"], routed | {"num_experts": 2 * groups, "groups": groups, "capacity": capacity}
    )


X, IDS = torch.ones(3, 8), torch.zeros(3, 2, dtype=torch.int32)
REFUSALS = {
    "moe_pack: num_experts is 7, but must be a multiple of 2": lambda: pack(X, X[:, :2], IDS, 7, 2),
    "moe_pack: capacity is 0, but must be from 1 to": lambda: pack(X, X[:, :2], IDS, 8, 2, 0),
    "moe_pack: the number of groups is 2048, but must be from 1 to 1024": lambda: pack(X, X[:, :2], IDS, 2048, 2048),
    "moe_pack: topk_weights is of shape [3, 8], but must be of shape [3, 2]": lambda: pack(X, X, IDS, 8, 2),
    "moe_reduce: weights is of shape [3, 8], but must be of shape [3, 2]": lambda: reduce(X, IDS, X),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message]()


def test_the_peers_do_the_same_work(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    arguments = cases.pack_workload(torch.device(device), 16, 3, 32, 6)
    ours, *peers = (entrant(arguments)(**arguments) for entrant in lineup_of("moe_pack", "").values())
    assert len(peers) == 2
    torch.testing.assert_close(peers, [ours] * 2, rtol=0, atol=0)
    assert CASES["moe_pack"].cost(arguments).bytes_moved > ours[0].nbytes + arguments["x"].nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [*cases.SHAPES, (256, 8, 7168, 8192)], ids=str)
def test_at_the_sizes_of_models(shape):
    device = torch.device("cuda")
    for capacity in (None, shape[-1]):
        settings = {"capacity": capacity, "zero_padding": True}
        assert_meets_contract(CASES["moe_pack"], cases.pack_workload(device, *shape) | settings)
    assert_meets_contract(CASES["moe_reduce"], cases.reduce_workload(device, *shape))


@pytest.mark.gpu
def test_rows_past_2_to_the_31():
    x = torch.randn(2**16 + 8, 8192, dtype=torch.bfloat16, device="cuda")
    ids = torch.arange(4, device="cuda").expand(len(x), 4)
    rows, _, slots, _ = pack(x, ids.float(), ids, 4, 4, None, False)
    assert torch.equal(rows[-len(x) :], x)
    assert torch.equal(reduce(rows, slots), 4 * x)
