"""Attention's Gluon kernels: on a Hopper GPU if there is one, and otherwise in the simulator."""

import subprocess
import sys

import pytest
import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from opweld.custom_ops.attention.flash import call, saved_grads
from opweld.custom_ops.attention.flash import config as flash_config
from opweld.custom_ops.attention.flash.hopper import backward, config, forward, narrow
from opweld.custom_ops.attention.flash.ops import flash_attention
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.custom_ops.runtime.replay import Replays
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops import gluon_simulator


@pytest.fixture
def kernels(device, monkeypatch):
    """Those that were launched. With two SMs, a program takes several work tiles."""
    real, launched = devices.device_info(torch.empty(0, device=device).device), []
    if not real.is_hopper:
        pytest.skip("needs a Hopper GPU, or none")
    monkeypatch.setattr(call, "device_info", lambda device: real._replace(specializes_warps=True, num_sms=2))
    monkeypatch.setattr(config, "pays", lambda problem, differentiates: True)
    run = Launch.run if device == "cuda" else gluon_simulator.simulate
    monkeypatch.setattr(torch.autograd, "grad", torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad))
    with intercepted_launches(lambda launch: (launched.append(launch.kernel), run(launch))):
        yield launched


def operands(randn, q_len, k_len, sizes=(128, 128), batch=1, heads=(2, 1), dtype=torch.bfloat16):
    shapes = {"q": (heads[0], q_len, sizes[0]), "k": (heads[1], k_len, sizes[0]), "v": (heads[1], k_len, sizes[1])}
    return {name: randn(batch, *shape, dtype=dtype, grad=False) for name, shape in shapes.items()}


def padded_causal_mask(batch, q_len, k_len):
    rows, columns = torch.arange(q_len)[:, None], torch.arange(k_len)
    return (columns <= rows + k_len - q_len) & (columns >= 150 * torch.arange(batch).view(-1, 1, 1, 1))


def additive(visible):
    return torch.zeros(visible.shape, dtype=torch.bfloat16).masked_fill(~visible, torch.finfo(torch.bfloat16).min)


def bias(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))


# The operands' sizes, and the other arguments.
DENSE = {
    "causal": ({"q_len": 400, "k_len": 400}, {"causal": True}),
    "full-float16": ({"q_len": 130, "k_len": 530, "sizes": (96, 72), "dtype": torch.float16}, {"scale": -0.1}),
    "window-sinks": (
        {"q_len": 450, "k_len": 450, "sizes": (64, 64)},
        {"causal": True, "window_left": 330, "sinks": torch.tensor([1.5, 6.0], dtype=torch.bfloat16)},
    ),
    "softcap": ({"q_len": 130, "k_len": 130}, {"softcap": 2.0}),
    "rows-that-see-nothing": (
        {"q_len": 300, "k_len": 40, "sizes": (192, 128), "heads": (1, 1)},
        {"causal": True, "bottom_right": True},
    ),
    "d256": ({"q_len": 200, "k_len": 200, "sizes": (256, 256)}, {"causal": True}),
    "boolean-mask": (
        {"q_len": 140, "k_len": 400, "batch": 2, "heads": (1, 1)},
        {"mask": padded_causal_mask(2, 140, 400)},
    ),
    "filling-mask-for-each-head": (
        {"q_len": 260, "k_len": 260, "sizes": (64, 64), "heads": (2, 1)},
        {"mask": padded_causal_mask(2, 260, 260).transpose(0, 1), "mask_fill": -1e30},
    ),
    "additive-mask": (
        {"q_len": 200, "k_len": 200, "sizes": (64, 64)},
        {"mask": additive(padded_causal_mask(2, 200, 200)[1:])},
    ),
    "narrow-plain": ({"q_len": 197, "k_len": 197, "sizes": (64, 64), "batch": 2}, {}),
    "narrow-long": ({"q_len": 520, "k_len": 530, "sizes": (64, 64), "heads": (1, 1)}, {}),
    "narrow-causal": ({"q_len": 197, "k_len": 197, "sizes": (64, 64), "batch": 2}, {"causal": True}),
    "narrow-causal-long": (
        {"q_len": 1030, "k_len": 1100, "sizes": (64, 64), "heads": (1, 1)},
        {"causal": True, "bottom_right": True},
    ),
    "narrow-more-queries-than-keys": ({"q_len": 300, "k_len": 70, "sizes": (64, 48)}, {"window_right": 3}),
    "narrow-wide-block": ({"q_len": 70, "k_len": 100, "sizes": (64, 64), "batch": 3}, {}),
    "narrow-one-block": ({"q_len": 70, "k_len": 50, "sizes": (40, 56), "batch": 5}, {}),
    "narrow-zero-scale": ({"q_len": 70, "k_len": 70, "sizes": (64, 64)}, {"scale": 0.0}),
    "narrow-rows-that-see-nothing": (
        {"q_len": 400, "k_len": 70, "sizes": (64, 64)},
        {"causal": True, "bottom_right": True},
    ),
    "narrow-padded-keys": (
        {"q_len": 130, "k_len": 300, "sizes": (64, 64), "batch": 4, "heads": (1, 1)},
        {"mask": torch.arange(300) < torch.tensor([300, 0, 128, 150]).view(-1, 1, 1, 1)},
    ),
    "narrow-additive-padding-dropout": (
        {"q_len": 130, "k_len": 200, "sizes": (64, 64), "batch": 2, "heads": (1, 1)},
        {
            "mask": additive(torch.arange(200) >= torch.tensor([140, 200]).view(-1, 1, 1, 1)).expand(-1, -1, 130, -1),
            "dropout_p": 0.2,
            "noise": words(2, 1, 330),
        },
    ),
    "narrow-shared-bias": (
        {"q_len": 140, "k_len": 256, "sizes": (64, 64), "batch": 3},
        {"mask": bias(1, 2, 140, 256)},
    ),
    "narrow-causal-bias-with-full-blocks": (
        {"q_len": 264, "k_len": 264, "sizes": (64, 40), "batch": 2},
        {"mask": bias(2, 1, 264, 264).triu(-100), "causal": True},
    ),
    "narrow-bias-that-ends-within-a-block": (
        {"q_len": 70, "k_len": 72, "sizes": (64, 64)},
        {"mask": bias(1, 2, 70, 72)},
    ),
    "padded-keys": ({"q_len": 130, "k_len": 300}, {"mask": torch.arange(300).view(1, 1, 1, -1) < 150}),
    "alibi-dropout": (
        {"q_len": 140, "k_len": 270, "sizes": (64, 128)},
        {"alibi_slopes": torch.tensor([0.1, 0.02]), "bottom_right": True, "dropout_p": 0.3, "noise": words(1, 2, 410)},
    ),
}


def check(name, arguments, kernels, device):
    arguments = {key: x.to(device) if torch.is_tensor(x) else x for key, x in arguments.items()}
    assert_meets_contract(CASES[name], arguments)
    is_narrow = max(arguments[operand].shape[-1] for operand in "qv") <= 64
    mask = arguments.get("mask")
    is_narrow &= mask is None or mask.shape[2] == 1 or mask.stride(2) == 0 or mask.itemsize == 2
    first = narrow.forward_of_narrow_heads if is_narrow else forward.forward_by_warpgroups
    assert {first, backward.backward_by_warpgroups} <= set(kernels)


@pytest.mark.parametrize("name", DENSE)
def test_dense_batches_meet_the_contract(name, kernels, randn, device):
    sizes, settings = DENSE[name]
    check("flash_attention", operands(randn, **sizes) | settings, kernels, device)


def test_a_tile_of_keys_sums_over_a_group_of_query_heads(kernels, randn, device):
    """With tiles enough for the GPU, a key head's group is not split."""
    check("flash_attention", operands(randn, 70, 390, (64, 64), heads=(4, 2)) | {"window_right": 200}, kernels, device)


SAVED = {
    "causal": ({"q_len": 300, "k_len": 300, "batch": 2, "heads": (4, 2)}, {"causal": True}),
    "full": (
        {"q_len": 130, "k_len": 270, "sizes": (64, 64), "heads": (5, 5), "dtype": torch.float16},
        {"softcap": 9.0},
    ),
    "after-a-prefix": ({"q_len": 200, "k_len": 328, "sizes": (96, 72)}, {"causal": True, "bottom_right": True}),
    "rows-that-see-nothing": ({"q_len": 328, "k_len": 200, "heads": (4, 1)}, {"causal": True, "bottom_right": True}),
    "dropout": ({"q_len": 140, "k_len": 270}, {"softcap": 2.0, "dropout_p": 0.3, "noise": words(1, 2, 410)}),
}


@pytest.mark.parametrize("name", SAVED)
def test_dq_from_saved_gradients_meets_the_contract(name, kernels, randn, device, monkeypatch):
    """The scratch memory holds two or three heads, and starts out as NaN."""
    monkeypatch.setattr(config, "_SHORTEST_SAVED", 1)
    monkeypatch.setattr(flash_config, "SAVED_BYTES", 19 * 128 * 128 * 2)
    monkeypatch.setattr(flash_config, "SAVED_PER_QUERY_BYTE", 1000)
    allocate = saved_grads.allocate
    monkeypatch.setattr(saved_grads, "allocate", lambda *arguments: allocate(*arguments).fill_(torch.nan))
    sizes, settings = SAVED[name]
    check("flash_attention", operands(randn, **sizes) | settings, kernels, device)
    assert saved_grads.saved_product in kernels


@pytest.mark.parametrize(
    "extras",
    [
        {"causal": False},
        {},
        {"alibi_slopes": torch.rand(3, 2) / 8, "dropout_p": 0.2, "noise": words(2, 690)},
    ],
    ids=["plain", "causal", "alibi-dropout"],
)
@pytest.mark.parametrize("size", [64, 128])
def test_varlen_batches_meet_the_contract(size, extras, kernels, randn, device):
    arguments = {name: x[0] for name, x in operands(randn, 290, 400, (size, size)).items()}
    totals = {"cu_seqlens_q": torch.tensor([3, 210, 210, 280]), "cu_seqlens_k": torch.tensor([0, 300, 310, 400])}
    check("varlen_attention", arguments | totals | {"causal": True, "bottom_right": True} | extras, kernels, device)


def test_a_replay_reads_its_own_tensors(randn, device, monkeypatch):
    real, seen = devices.device_info(torch.empty(0, device=device).device), []
    monkeypatch.setattr(call, "device_info", lambda device: real._replace(specializes_warps=True))
    monkeypatch.setattr(Launch, "run", lambda launch: lambda *values: seen.extend(values))
    monkeypatch.setattr(Launch, "prepared", lambda launch, buffer_of: None)
    monkeypatch.setattr(flash_attention, "replays", Replays(flash_attention._compute))
    calls = [operands(randn, 70, 70) for _ in range(3)]
    for arguments in calls:
        flash_attention(*arguments.values())
    bases = [value.base.data_ptr() for value in seen if isinstance(value, TensorDescriptor)]
    assert bases == [tensor.data_ptr() for tensor in calls[2].values()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would hang or race")
@pytest.mark.parametrize(
    ("part", "name", "fault", "message"),
    [
        ("mbarrier", "wait", lambda memory, parity, pred=True: None, "may not have been written"),
        ("mbarrier", "arrive", lambda memory, pred=True: None, "deadlock"),
        (
            "hopper",
            "warpgroup_mma_wait",
            lambda count, deps: gluon_simulator._wait_for_wgmmas(count, deps[:1]),
            "given up",
        ),
        (
            "hopper",
            "warpgroup_mma_wait",
            lambda count, deps: gluon_simulator._wait_for_wgmmas(count + 1, deps),
            "while it runs",
        ),
    ],
)
def test_the_simulator_notices_a_broken_handover(part, name, fault, message, kernels, randn, monkeypatch):
    monkeypatch.setattr(gluon_simulator.STAND_INS[part], name, fault)
    with pytest.raises(Exception, match=message):
        torch.ops.opweld.flash_attention(**operands(randn, 70, 400))


@pytest.mark.gpu
@pytest.mark.parametrize("workload", ["causal", "dropout"])
def test_the_bits_stay_the_same_while_another_process_takes_turns_on_the_gpu(workload):
    case = CASES["flash_attention"]
    arguments = case.workloads[workload](torch.device("cuda"))
    expected = case.op(**arguments)[0]
    busy = "import torch\nx = torch.ones(2**24, device='cuda')\nprint(flush=True)\nwhile True: x.sum().item()"
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            assert all(torch.equal(case.op(**arguments)[0], expected) for _ in range(200))
        finally:
            rival.kill()
