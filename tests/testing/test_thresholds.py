"""What `opweld verify` puts down to one rounding, and what it does not."""

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.testing.accuracy import three_results
from opweld.testing.thresholds import held_at_the_limit, overflowing_with_a_product, rounding_decides_a_choice


def test_only_an_overflow_beside_the_limit_counts_as_the_limit():
    ours = torch.tensor([torch.inf, -torch.inf, torch.inf, torch.nan, torch.inf], dtype=torch.float16)
    exact = torch.tensor([65_400, -65_400, 60_000, 65_400, torch.inf], dtype=torch.float64)
    expected = torch.tensor([65_504, -65_504, torch.inf, torch.nan, torch.inf], dtype=torch.float16)
    torch.testing.assert_close(held_at_the_limit(ours, exact.half(), exact), expected, rtol=0, atol=0, equal_nan=True)
    assert held_at_the_limit(ours[2], torch.tensor(65_400.0).half(), exact[2]) == 65_504
    assert held_at_the_limit(ours[2], ours[2], exact[2]) == torch.inf


@pytest.mark.parametrize(
    ("second", "chosen", "is_excused"),
    [(1e-6 - 5e-8, 1, True), (1e-6 - 5e-8, 2, False), (1e-6, 1, False), (0.0, 1, False)],
    ids=["a near tie", "another expert", "a true tie", "a clear lead"],
)
def test_only_a_near_tie_excuses_another_choice(second, chosen, is_excused):
    case, call = CASES["moe_route"], {"logits": torch.tensor([[1e-6, second, -1.0, -2.0]]), "top_k": 1}
    _, eager, exact = three_results(case, call, differentiate=False)["output 1"]
    assert eager.item() == exact.item() == 0
    results = {"output 1": (torch.full_like(eager, chosen), eager, exact)}
    assert rounding_decides_a_choice(case, call, results) == is_excused


def test_an_overflow_is_excused_only_after_a_product_beside_the_limit():
    weight = torch.tensor([[65_440.0], [65_000.0], [65_440.0]], dtype=torch.float16)
    call = {"x": weight.new_ones(1, 1), "weight": weight[None], "sizes": torch.tensor([1])}
    ours = torch.tensor([[torch.inf, torch.inf, 1.0]], dtype=torch.float16)
    excused = overflowing_with_a_product(CASES["group_gemm"], call, {"output 0": (ours, weight.T, weight.T)}, False)
    assert excused["output 0"].tolist() == [[True, False, False]]
