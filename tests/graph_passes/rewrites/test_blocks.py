import copy

import pytest
import torch

from tests.graph_passes.blocks import WIDTH, FastBlock, NanoBlock
from tests.graph_passes.harness import Recorder, assert_close, check

FAST_SITES = {"attention": 1, "rope": 1, "norm": 2, "mlp": 1}


@pytest.mark.parametrize("dynamic", [False, True])
def test_nanogpt_style(dynamic, randn, device):
    check(NanoBlock().to(device), randn(2, 9, WIDTH), fused={"attention": 1, "norm": 2}, dynamic=dynamic)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float32, True)])
def test_gpt_fast_style(dtype, dynamic, randn, device):
    block, positions = FastBlock().to(device, dtype), torch.arange(9, device=device)
    check(block, randn(2, 9, WIDTH, dtype=dtype), positions, fused=FAST_SITES, dynamic=dynamic)


@torch.no_grad()
def test_gpt_fast_style_decoding(randn, device):
    block, recorder = FastBlock(cached_batch=2).to(device), Recorder()
    twin = copy.deepcopy(block)
    compiled = torch.compile(twin, backend=recorder, fullgraph=True)
    for position in torch.arange(3, device=device)[:, None]:
        x = randn(2, 1, WIDTH)
        assert_close([compiled(x, position), twin.keys], [block(x, position), block.keys])
    assert recorder.fused == {"attention": 1, "rope": 1, "linear": 4}
