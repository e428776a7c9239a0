"""The matrix product against torch's, on each of its paths, and the code that it compiles to."""

import itertools
import re
import subprocess
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from triton.backends.nvidia.compiler import get_ptxas
from triton.tools.tensor_descriptor import TensorDescriptor

from opweld import fused_gate_up, linear_swiglu
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.dense import config, ops
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.case import normal
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.functional.products import matmul
from opweld.testing.accuracy import assert_meets_contract, poisoned_allocations
from opweld.testing.drawing import with_layout
from tests.custom_ops import gpus
from tests.custom_ops.compiling import compile_offline
from tests.custom_ops.offline import blank
from tests.custom_ops.precision import matmul_precision
from tests.custom_ops.races import races_in

# With two multiprocessors, small products take the largest tiles, and a program takes several.
SMALL_HOPPER = devices.H100._replace(num_sms=2)
LAYOUTS = list(itertools.product(["contiguous", "reversed"], repeat=2))
TILED, SKINNY, STAGED, REDUCED = "tiled_gemm", "skinny_gemm", "_copy_lines", "split_k_reduce"
on_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="asserts Hopper's paths"
)


@pytest.fixture
def whole(device):
    """Small integers, whose products and sums are exact in float32 in any order."""
    return lambda *shape, dtype=torch.float16: torch.randint(-3, 4, shape).to(device, dtype)


def run(function, *arguments, target=devices.H100):
    """The result, and the launches that made it."""
    launches = []

    def note(launch):
        launches.append(launch)
        launch.run()

    with mock.patch.object(devices, "stand_in", target), intercepted_launches(note), poisoned_allocations():
        return function(*arguments), launches


def names(launches):
    return [launch.kernel.__name__ for launch in launches]


def assert_exact(out, input, other, bias=0):
    torch.testing.assert_close(out, (input.double() @ other.double() + bias).to(out.dtype), rtol=0, atol=0)


@on_hopper
@pytest.mark.parametrize(("left", "right"), LAYOUTS)
def test_a_persistent_program_reads_either_layout_in_place(left, right, whole):
    input, other, bias = with_layout(whole(248, 72), left), with_layout(whole(72, 504), right), whole(504)
    out, (launch,) = run(matmul, input, other, bias, target=SMALL_HOPPER)
    assert all(isinstance(launch.arguments[name], TensorDescriptor) for name in ("a", "b", "out"))
    assert_exact(out, input, other, bias)


@on_hopper
@pytest.mark.parametrize(("side", "kernels"), [(257, [STAGED, STAGED, TILED]), (41, [TILED])])
def test_odd_strides_are_copied_only_if_that_pays(side, kernels, whole):
    input, other = with_layout(whole(side, 33), "stepped"), with_layout(whole(33, side), "offset")
    out, launches = run(matmul, input, other, target=SMALL_HOPPER)
    assert names(launches) == kernels
    assert_exact(out, input, other)


@pytest.mark.parametrize("target", [devices.H100, gpus.RTX_3090], ids=["hopper", "ampere"])
def test_few_deep_tiles_are_split_and_activated_once(target, whole):
    input, other, bias = whole(40, 2600), whole(2600, 24), whole(24)
    out, launches = run(matmul, input, other, bias, "relu", target=target)
    assert names(launches) == [TILED, REDUCED]
    assert torch.equal(out, (input.double() @ other.double() + bias).relu().half())


@pytest.mark.parametrize("layout", ["contiguous", "reversed"])
@pytest.mark.parametrize("shapes", [((72,), (72, 5)), ((2, 3, 72), (72, 5)), ((2, 3, 72), (72,))], ids=str)
def test_few_rows_or_one_column_stream_the_other_operand(shapes, layout, whole):
    input, other = (with_layout(whole(*shape), layout) for shape in shapes)
    out, launches = run(matmul, input, other)
    assert names(launches) == [SKINNY if input.dim() == 1 or layout == "contiguous" else TILED]
    assert_exact(out, input, other)


BATCHES = {
    "both broadcast": lambda whole: (whole(2, 1, 3, 8), whole(3, 8, 16)),
    "expanded": lambda whole: (whole(3, 8).expand(2, 3, 8), whole(8, 16).expand(2, 8, 16)),
    "one row and an expanded batch": lambda whole: (whole(1, 8), whole(8, 16).expand(2, 8, 16)),
    "rows that only a copy can merge": lambda whole: (whole(2, 1, 2, 1, 8).expand(2, 2, 2, 2, 8), whole(8, 4)),
    "heads of tokens": lambda whole: (whole(2, 3, 2, 8).transpose(1, 2), whole(2, 5, 2, 8).permute(0, 2, 3, 1)),
    "three that cannot merge": lambda whole: (whole(2, 1, 2, 1, 8), whole(2, 1, 8, 8)),
    "a vector and a batch": lambda whole: (whole(8), whole(2, 8, 1)),
    "two vectors": lambda whole: (whole(5), whole(5)),
    "an empty batch": lambda whole: (whole(0, 3, 8), whole(1, 8, 2)),
    "no depth": lambda whole: (whole(2, 3, 0), whole(0, 4)),
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches_broadcast_as_in_torch(name, whole):
    input, other = (operand.requires_grad_() for operand in BATCHES[name](whole))
    with poisoned_allocations():
        out = matmul(input, other)
    expected, grad = input @ other, whole(*out.shape)
    results = [(each, *torch.autograd.grad(each, (input, other), grad)) for each in (out, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_gradient_of_a_transposed_weight_has_its_layout_and_a_gradient_of_its_own(randn):
    x, weight = randn(2, 3, 4, dtype=torch.float64), randn(5, 4, dtype=torch.float64)
    assert torch.autograd.grad(matmul(x, weight.T).sum(), weight)[0].is_contiguous()
    assert torch.autograd.gradgradcheck(lambda x, weight: matmul(x, weight.T), (x, weight), fast_mode=True)


@pytest.mark.parametrize("rows", [3, 40])
def test_relu_keeps_nan_and_infinity_where_torch_has_them(rows, whole):
    input, other, bias = whole(rows, 24), whole(24, 16), whole(16).requires_grad_()
    input[1, 23], other[0, 15] = torch.nan, torch.inf
    results = [matmul(input, other, bias, "relu"), F.relu(input @ other + bias)]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(each[2].sum(), bias) for each in results), rtol=0, atol=0)


def test_autocast_lowers_the_operands_and_the_bias(whole, device):
    input, other, bias = (whole(*shape, dtype=torch.float32) for shape in ((2, 8), (8, 4), (4,)))
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(matmul(input, other, bias), torch.addmm(bias, input, other), rtol=0, atol=0)


# TF32 has ten bits after the point. Rounded, this is 1 + 2^-10; cut off, it would be 1.
NEARLY = 1 + 3 * 2**-12


@pytest.mark.parametrize("side", [16, 256], ids=["in the loop", "staged"])
def test_tf32_rounds_both_operands(side, device):
    input, other = torch.full((side, 2), NEARLY, device=device), torch.full((2, side), -NEARLY, device=device)
    with matmul_precision("tf32"):
        out, _ = run(matmul, input, other, target=SMALL_HOPPER)
    assert out.unique().tolist() == [-2 * (1 + 2**-10) ** 2]


@pytest.mark.parametrize("compiled", [False, True], ids=["replayed", "compiled"])
def test_a_change_of_precision_is_noticed(compiled, device):
    options = {"mode": "reduce-overhead"} if device == "cuda" else {}
    function = torch.compile(matmul, backend="opweld", fullgraph=True, **options) if compiled else matmul
    input, other = torch.full((16, 2), NEARLY, device=device), torch.full((2, 16), 0.5, device=device)
    for name, expected in [("ieee", NEARLY), ("tf32", 1 + 2**-10), ("ieee", NEARLY)]:
        with matmul_precision(name):
            assert [function(input, other)[0, 0].item() for _ in range(3)] == [expected] * 3


def test_a_split_product_is_replayed(whole):
    ops.matmul.replays.clear()
    with mock.patch.object(ops.matmul, "launcher", wraps=ops.matmul.launcher) as launcher:
        for _ in range(3):
            input, other = whole(1, 1400, 40).mT, whole(1400, 8)
            assert_exact(matmul(input, other), input, other)
    assert launcher.call_count == 2


def gate_up(x, gate, up):
    return (F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)).to(x.dtype)


@pytest.mark.parametrize("target", [devices.H100, gpus.RTX_3090], ids=["hopper", "ampere"])
def test_gate_and_up_are_found_wherever_each_call_has_them(target, whole, monkeypatch):
    """These calls have one signature, so a replay would read one call's up weight at another's distance."""
    monkeypatch.setattr(devices, "stand_in", target)
    ops.fused_gate_up.replays.clear()
    x, weights = whole(40, 16), whole(4, 24, 16)
    for first, second in [(0, 1), (0, 1), (0, 3), (2, 1), (1, 1)]:
        gate, up = weights[first], weights[second]
        torch.testing.assert_close(fused_gate_up(x, gate, up), gate_up(x, gate, up))


def test_linear_swiglu_takes_the_dense_product(whole):
    x, weight = whole(2, 64, 16), whole(2 * 136, 16)
    out, launches = run(linear_swiglu, x, weight, target=SMALL_HOPPER)
    assert names(launches) == [TILED]
    torch.testing.assert_close(out, gate_up(x, *weight.chunk(2)))


_X = torch.ones(2, 3, 8)
REFUSALS = {
    "input is a scalar": (_X[0, 0, 0], _X),
    "other is of shape [2, 3, 8], but must be of shape [8] or [..., 8, columns]": (_X, _X),
    "other is of shape [3, 8, 1], but must be a batch that broadcasts with input's [2]": (_X, torch.ones(3, 8, 1)),
    "other is torch.float16, but must be torch.float32": (_X, _X.mT.half()),
    "input is torch.int64": (_X.long(), _X.mT.long()),
    "bias is of shape [8], but must be of shape [3]": (_X, _X.mT, _X[0, 0]),
    "bias is given, but must be None when other is a vector": (_X, _X[0, 0], _X[0, 0, :1]),
    "activation is 'tanh', but must be 'relu' or": (_X, _X.mT, None, "tanh"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(f"opweld.matmul: {message}")):
        matmul(*REFUSALS[message])


def launches_for(target, function, *arguments):
    launches = []
    with (
        mock.patch.dict("os.environ", TRITON_INTERPRET="1"),
        mock.patch.object(devices, "stand_in", target),
        intercepted_launches(launches.append),
    ):
        function(*arguments)
    return launches


@pytest.mark.parametrize("rows", [1, 512])
def test_the_depth_is_no_constant_of_a_kernel(rows):
    def constants(depth):
        launches = launches_for(devices.H100, matmul, blank(rows, depth), blank(depth, 4096))
        return str(
            [each.arguments[param.name] for each in launches for param in each.kernel.params if param.is_constexpr]
        )

    assert len({constants(depth) for depth in range(1000, 51000, 1000)}) <= 2


def in_tf32(input, other):
    with matmul_precision("tf32"):
        return matmul(input.float(), other.float())


LARGE = {
    "bfloat16": lambda x, weights: matmul(x.T, weights[0], weights[1, 0], "silu"),
    "tf32": lambda x, weights: in_tf32(x, weights[0]),
    "gated": lambda x, weights: fused_gate_up(x, *weights),
}


@pytest.mark.parametrize("name", LARGE)
def test_hoppers_main_loop_keeps_the_tensor_cores_busy(name, tmp_path, monkeypatch):
    kernel, programs, _, arguments = launches_for(devices.H100, LARGE[name], blank(2048, 2048), blank(2, 2048, 2048))[
        -1
    ]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    compiled = compile_offline(kernel, 90, arguments)
    ttgir, ptx = compiled.asm["ttgir"], compiled.asm["ptx"]
    assert programs <= devices.H100.num_sms and compiled.metadata.shared <= devices.H100.shared_memory
    # One flattened loop, whose one product is the widest there is, and runs on into the next step.
    assert ttgir.count("scf.for") == ttgir.count("ttng.warp_group_dot ") == 1 and ".m64n256k" in ptx
    assert "pendings = 1" in ttgir and not races_in(ttgir)
    # A store is awaited by the next one, and not where it starts.
    assert ttgir.index("async_tma_store_wait") < ttgir.index("async_tma_copy_local_to_global")
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report and "serialized" not in report


@pytest.mark.parametrize(("target", "rows"), [(gpus.RTX_3090, 2048), (devices.H100, 64)], ids=["sm_86", "sm_90"])
def test_tf32_that_is_rounded_in_the_loop_fits_and_is_awaited(target, rows, monkeypatch):
    kernel, _, _, arguments = launches_for(target, in_tf32, blank(rows, 64), blank(64, 16384))[0]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    compiled = compile_offline(kernel, target.arch, arguments)
    assert "cvt.rna.tf32" in compiled.asm["ptx"] and compiled.metadata.shared <= target.shared_memory
    assert "pendings = 1" not in compiled.asm["ttgir"]


@pytest.mark.gpu
@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
@pytest.mark.parametrize(
    ("dtype", "setting"), [(torch.bfloat16, "ieee"), (torch.float32, "ieee"), (torch.float32, "tf32")], ids=str
)
def test_large_products_are_exact(dtype, setting, layouts, whole):
    for rows, depth, columns in [(4104, 1032, 4360), (128, 4096, 14336), (512, 16384, 512), (1, 4096, 4096)]:
        input, other = map(with_layout, (whole(rows, depth, dtype=dtype), whole(depth, columns, dtype=dtype)), layouts)
        with matmul_precision(setting):
            assert_exact(matmul(input, other), input, other)


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [*config.THROUGH_TMA, *config.THROUGH_POINTERS], ids=str)
def test_every_tile_is_exact_plain_and_gated(tiles, whole, monkeypatch):
    monkeypatch.setattr(config, "THROUGH_TMA" if tiles in config.THROUGH_TMA else "THROUGH_POINTERS", (tiles,))
    layout = "contiguous" if tiles in config.THROUGH_TMA else "offset"
    x, up, gate = (
        with_layout(whole(rows, 264), layout) for rows in (2056 if layout == "contiguous" else 120, 4360, 4360)
    )
    assert_exact(run(matmul, x, gate.T)[0], x, gate.T)
    torch.testing.assert_close(run(fused_gate_up, x, gate, up)[0], gate_up(x, gate, up))


@pytest.mark.gpu
def test_tf32_is_as_accurate_as_cublas():
    with matmul_precision("tf32"):
        for rows in (4, 64, 1024):
            arguments = {
                "input": torch.randn(rows, 1024, device="cuda"),
                "other": torch.randn(1024, 1024, device="cuda") / 32,
            }
            assert_meets_contract(CASES["matmul"], arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [256, 255])
def test_rows_past_2_to_the_31(depth):
    if torch.cuda.mem_get_info()[1] < 32 << 30:
        pytest.skip("needs a 32 GiB GPU")
    values = partial(normal, torch.device("cuda"))
    x, weight = values(2**23 + 2**16, depth).round_(), values(depth, 256).round_()
    assert_exact(matmul(x, weight)[-300:], x[-300:], weight)
