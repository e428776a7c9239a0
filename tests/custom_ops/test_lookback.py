"""Wide rows, whose chunks are finished by later programs than those that reduce them."""

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.common import lookback
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import assert_meets_contract

WIDTH = 20_000
CALLS = {
    "softmax": lambda rows: {"input": rows(), "dim": -1},
    "rms_norm": lambda rows: {"x": rows(), "weight": rows()[0], "eps": 1e-6},
    "add_layer_norm": lambda rows: {"x": rows() + 3, "residual": rows(), "normalized_shape": [WIDTH]},
}


@pytest.mark.parametrize("lag_bytes", [0, 1 << 16, 1 << 30], ids=["a row", "some rows", "all rows"])
@pytest.mark.parametrize("name", CALLS)
def test_any_lag_meets_the_contract(name, lag_bytes, randn, monkeypatch):
    monkeypatch.setattr(lookback, "LAG_BYTES", lag_bytes)
    arguments, lags = CALLS[name](lambda: randn(4, WIDTH, dtype=torch.bfloat16, grad=False)), []
    with intercepted_launches(lambda launch: (lags.append(launch.arguments.get("lag")), launch.run())):
        assert_meets_contract(CASES[name], arguments)
    assert any(lags)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_more_programs_than_are_resident_give_the_same_bits_as_few(name, randn):
    arguments = CALLS[name](lambda: randn(2000, WIDTH, dtype=torch.bfloat16, grad=False))
    last = {key: x[-2:] if torch.is_tensor(x) and x.dim() == 2 else x for key, x in arguments.items()}
    whole, alone = (torch.utils._pytree.tree_leaves(CASES[name].op(**each))[0] for each in (arguments, last))
    assert torch.equal(whole[-2:], alone)
