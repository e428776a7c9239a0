import subprocess
import sys

import pytest

pytestmark = pytest.mark.no_device

# torch takes a build without these functions to have no torch.distributed, and leaves out all that depends on it.
WITHOUT_DISTRIBUTED = """
import sys
from unittest import mock

class Remover:
    def find_spec(self, name, *_):
        if name == "torch.distributed":
            for part in ("c10d", "rpc", "dist_autograd"):
                delattr(sys.modules["torch._C"], f"_{part}_init")

sys.meta_path.insert(0, Remover())
import torch

# Unlike a real build's, this one's C++ looks DTensor up, once.
x = torch.ones(2, 8)
sys.modules["torch.distributed.tensor"] = mock.Mock(DTensor=type("DTensor", (), {}))
torch.compile(torch.nn.RMSNorm(8), backend="eager")(x)
del sys.modules["torch.distributed.tensor"]

import opweld.distributed

assert opweld.explain(torch.nn.RMSNorm(8), x).matched["norm"] == 1
try:
    opweld.distributed.fused_moe(x, x, x, x, x)
except RuntimeError as error:
    print(error)
"""


def test_opweld_works_on_a_torch_without_distributed():
    process = subprocess.run([sys.executable, "-c", WITHOUT_DISTRIBUTED], capture_output=True, text=True)
    assert "this build of torch has no torch.distributed" in process.stdout, process.stderr
