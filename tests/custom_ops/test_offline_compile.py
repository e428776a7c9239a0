"""Every kernel compiles for each architecture from sm_80 to sm_120, and fits that GPU's memories. No GPU is needed."""

import importlib
import itertools
import pkgutil
import re
from functools import partial
from unittest import mock

import pytest
import torch
import triton

from opweld import custom_ops
from opweld.custom_ops.attention.flash.hopper import config as warpgroup_config
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.quantized import config as quantized_config
from opweld.custom_ops.runtime import devices, interpreter_internals
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.custom_ops.runtime.triton_internals import parameter_sizes, parameters_of
from tests.custom_ops import gpus, offline
from tests.custom_ops.compiling import compile_offline, report_on, resources_of
from tests.custom_ops.fitting import assert_fit, lowered
from tests.custom_ops.offline.quantized import QUANTIZED
from tests.custom_ops.races import leaves_barriers_valid
from tests.marks import slow_among

pytestmark = pytest.mark.no_device

GPUS = {"sm_80": gpus.A100, "sm_86": gpus.RTX_3090, "sm_90": devices.H100}
# These run the tiles of sm_86 with other instructions, and from sm_100 on with TMA.
LATER_GPUS = {"sm_89": gpus.RTX_4090, "sm_100": gpus.B200, "sm_120": gpus.RTX_5090}
WITH_WARPGROUPS = devices.H100._replace(specializes_warps=True)

CALLS = {}
for family in pkgutil.iter_modules(offline.__path__, f"{offline.__name__}."):
    CALLS |= importlib.import_module(family.name).CALLS


def unmultiplied(a, b):
    """No value is read here, and a CPU takes up to a minute for the products that go to cuBLAS."""
    return a.new_empty(torch.matmul(a.to("meta"), b.to("meta")).shape)


@pytest.fixture
def launches_of(monkeypatch):
    def record(call, target):
        name, make_arguments, with_backward = CALLS[call]
        case, arguments = CASES[name], make_arguments()
        leaves = [arguments[name] for name in case.leaves_in(arguments) if with_backward]
        launches = []
        for leaf in leaves:
            leaf.requires_grad_()
        with (
            monkeypatch.context() as patch,
            mock.patch.object(devices, "stand_in", target),
            intercepted_launches(launches.append),
        ):
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setattr(torch.Tensor, "__matmul__", unmultiplied)
            outputs = case.op(**arguments)
            if leaves:
                out = outputs[0] if isinstance(outputs, tuple) else outputs
                torch.autograd.grad(out, leaves, torch.empty_like(out), allow_unused=True)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        assert launches
        return launches

    return record


# Each of these takes long, and has a quicker neighbour that differs only in size or in an option.
SLOW = {
    "attention-d256-float32",
    "attention-d64-mask",
    "attention-d256-causal",
    "attention-d64-causal",
    "attention-d256-mask",
    "attention-d264-40",
    "attention-d512-float32",
    "delta-float32-wide",
    "experts-gpt-oss-train",
    "kda-wide",
    "kda-float32-wide",
    *(f"paged-{step}" for step in ("d64", "d256", "d256-fp8", "d512", "d512-float32", "d64-float32")),
}
SLOW_ON = {
    "sm_80": set(CALLS),  # sm_86 has the same instructions, and less shared memory.
    "sm_86": SLOW
    | {"attention-d64-float32", "attention-d128-mask", "attention-d40-264", "attention-d1024-mask", "typhoon-paged"}
    | {"lora-mlp", "lora-float32", "lora-fp8", "lora-rank-256", "lora-dropout"},
    "sm_90": SLOW | {call for call in CALLS if re.search("attention-d|experts-", call)},
}


def on_each(targets, calls):
    """Gluon changes most between releases, so the calls that may run its kernels are compiled on the newest too."""
    pairs = []
    for call, target in itertools.product(calls, targets):
        marks = [pytest.mark.slow] * (call in SLOW_ON[target])
        marks += [pytest.mark.newest] * (target == "sm_90" and call.startswith(("sparse", "int4")))
        pairs.append(pytest.param(call, target, marks=marks))
    return pytest.mark.parametrize(("call", "target"), pairs)


@on_each(GPUS, CALLS)
def test_kernels_fit_the_gpu(call, target, launches_of):
    assert_fit(launches_of(call, GPUS[target]), GPUS[target])


# What is new to each GPU: FP8 on sm_89, tensor memory on sm_100, and TMA in little shared memory on sm_120.
SAMPLE = {
    "sm_89": ["indexer-fp8", "fp8-m64"],
    "sm_100": ["attention-d512-kept", "experts-t32", "fp8-m64"],
    "sm_120": ["attention-d256-decode", "experts-t32", "nvfp4-m2048"],
}


@pytest.mark.parametrize(
    ("call", "target"),
    [
        pytest.param(call, target, marks=[pytest.mark.slow] * (call not in SAMPLE[target]))
        for call in CALLS
        for target in LATER_GPUS
    ],
)
def test_kernels_fit_the_later_gpu(call, target, launches_of):
    assert_fit(launches_of(call, LATER_GPUS[target]), LATER_GPUS[target])


@pytest.mark.slow
@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("target", LATER_GPUS)
@pytest.mark.parametrize("call", [call for call in CALLS if "float32" in call])
def test_kernels_fit_the_later_gpu_in_tf32(call, target, launches_of):
    assert_fit(launches_of(call, LATER_GPUS[target]), LATER_GPUS[target])


@pytest.mark.usefixtures("tf32")
@on_each(["sm_86", "sm_90"], [call for call in CALLS if "float32" in call])
def test_kernels_fit_the_gpu_in_tf32(call, target, launches_of):
    assert_fit(launches_of(call, GPUS[target]), GPUS[target])


@on_each(["sm_86", "sm_90"], QUANTIZED)
def test_quantized_weights_are_decoded_in_registers(call, target, launches_of):
    """Triton carries the tensor cores' layout back to the loads only while nothing in the kernel stops it."""
    kernel, _, _, arguments = launches_of(call, GPUS[target])[0]
    compiled = compile_offline(kernel, GPUS[target].arch, arguments)
    loop = compiled.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
    assert "async_copy_global_to_local" in loop
    assert not re.search(r"tt\.load|local_alloc|local_store", loop)
    if arguments["SLICES"] > 1:  # The number of stages is chosen from this estimate.
        sizes = [arguments[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "STAGES", "SLICES")]
        stage = quantized_config.stage_bytes(arguments["F"], quantized_config.Tiles(*sizes))
        assert compiled.metadata.shared == stage * (arguments["STAGES"] - 1)


@pytest.mark.parametrize("call", ["attention-d128-causal", "experts-train"])
def test_hopper_uses_tma_and_warpgroup_products(call, launches_of):
    products = [
        launch
        for launch in launches_of(call, devices.H100)
        if launch.kernel.__name__ in ("attention_forward", "_grouped_gemm", "_outer_products")
    ]
    assert products
    for kernel, _, _, arguments in products:
        compiled = compile_offline(kernel, 90, arguments)
        assert "wgmma" in compiled.asm["ptx"] and "cp.async.bulk.tensor" in compiled.asm["ptx"]
        # The fastest tiles use every register and spill a few more.
        assert resources_of(compiled).spilled_bytes <= 256


ATTENTION = [f"attention-d{size}-{name}" for size in (64, 128, 256) for name in ("causal", "mask")]


@pytest.mark.newest
@pytest.mark.parametrize("call", slow_among([*ATTENTION, "varlen-alibi"], set(ATTENTION) - {"attention-d128-causal"}))
def test_attention_by_warpgroups_fits_the_gpu(call, launches_of, monkeypatch):
    """These leave products running on purpose. The simulator checks that their operands outlive them."""
    monkeypatch.setattr(warpgroup_config, "pays", lambda problem, differentiates: True)
    name, make_arguments, _ = CALLS[call]
    if call.endswith("mask"):  # A float32 mask's gradient is for the portable kernels.
        monkeypatch.setitem(CALLS, call, (name, partial(make_arguments, mask=torch.bool), True))
    launches = launches_of(call, WITH_WARPGROUPS)
    # Where dS is saved, a plain product takes the place of the kernel of dQ.
    assert sum(each.kernel.is_gluon() or each.kernel.__name__ == "saved_product" for each in launches) >= 3
    for kernel, _, _, arguments in launches:
        shared_memory, ttgir, *_ = lowered(kernel, 90, arguments)
        assert shared_memory <= devices.H100.shared_memory and not leaves_barriers_valid(ttgir)


@pytest.mark.newest
@pytest.mark.parametrize("call", ["scaled-row", "scaled-block", "scaled-gated", "scaled-experts"])
def test_scaled_products_by_warpgroups_fit_the_gpu(call, launches_of):
    (kernel, _, _, arguments), *_ = (each for each in launches_of(call, WITH_WARPGROUPS) if each.kernel.is_gluon())
    shared_memory, ttgir, *_ = lowered(kernel, 90, arguments)
    assert shared_memory <= devices.H100.shared_memory and not leaves_barriers_valid(ttgir)


@pytest.mark.newest
@pytest.mark.parametrize("call", ["int4-gated-m128", "int4-symmetric-m128", "nvfp4-m2048", "attention-bias"])
def test_kernels_by_warpgroups_keep_their_products_running_and_hardly_spill(call, launches_of):
    (kernel, _, _, arguments), *_ = (each for each in launches_of(call, WITH_WARPGROUPS) if each.kernel.is_gluon())
    compiled = compile_offline(kernel, 90, arguments)
    shared_memory, _, spilled_bytes = resources_of(compiled)
    assert shared_memory <= devices.H100.shared_memory and not leaves_barriers_valid(compiled.asm["ttgir"])
    assert spilled_bytes <= 16 and "serialized" not in report_on(compiled)


@pytest.mark.newest
@pytest.mark.parametrize("call", ["scaled-row", "scaled-block"])
def test_only_additions_stand_between_two_fp8_products(call, launches_of):
    (kernel, _, _, arguments), *_ = (each for each in launches_of(call, WITH_WARPGROUPS) if each.kernel.is_gluon())
    compiled = compile_offline(kernel, 90, arguments)
    between = re.search(r"DEPBAR.LE gsb0, 0x0(.*?)QGMMA", compiled.asm["sass"], re.DOTALL)[1]
    assert len(re.findall("FADD|FFMA", between)) == 64 and not re.search("BAR|SYNCS", between)
    assert resources_of(compiled).spilled_bytes == 0


@pytest.mark.newest
def test_attention_by_warpgroups_takes_its_softmax_while_the_values_are_multiplied(launches_of):
    """The assembler would move the wait ahead of the exponentials, and spill unless the weights replace the scores."""
    kernel, _, _, arguments = next(
        each for each in launches_of("attention-d128-causal", WITH_WARPGROUPS) if each.kernel.is_gluon()
    )
    compiled = compile_offline(kernel, 90, arguments)
    overlapped = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", compiled.asm["sass"], re.DOTALL)
    # A warpgroup has two loops, and a thread 64 scores. Triton's listing ends before the second warpgroup's.
    assert len(overlapped) >= 2 and all(code.count("MUFU.EX2") >= 64 for code in overlapped)
    unmasked = [code for code in overlapped if code.count("FSEL") < 64]
    assert unmasked and not any("LDL" in code or "STL" in code for code in unmasked)


BY_FOUR_WARPGROUPS = ["attention-short", "attention-padded", "varlen-short"]


@pytest.mark.newest
@pytest.mark.parametrize("call", BY_FOUR_WARPGROUPS)
def test_four_warpgroups_of_narrow_heads_share_an_sm(call, launches_of):
    kernel, _, _, arguments = launches_of(call, WITH_WARPGROUPS)[-1]
    compiled, programs = compile_offline(kernel, 90, arguments), 16 // arguments["num_warps"]
    shared_memory, registers, spilled_bytes = resources_of(compiled)
    assert kernel.__name__ == "forward_of_narrow_heads" and not leaves_barriers_valid(compiled.asm["ttgir"])
    # Each program takes 1 KiB more, which the limit for one leaves out.
    assert programs * (shared_memory + 1024) <= devices.H100.shared_memory + 1024
    assert registers <= 128 and spilled_bytes <= 32


LAYERS = [call for call in CALLS if call.startswith("layer-")]


@pytest.mark.newest
@pytest.mark.parametrize("call", LAYERS)
def test_layers_by_warpgroups_fit_the_gpu_and_store_in_vectors(call, launches_of):
    for kernel, _, _, arguments in launches_of(call, WITH_WARPGROUPS):
        compiled = compile_offline(kernel, 90, arguments)
        assert kernel.is_gluon() and compiled.metadata.shared <= devices.H100.shared_memory
        assert not leaves_barriers_valid(compiled.asm["ttgir"])
        assert set(re.findall(r"st\.global\S*", compiled.asm["ptx"])) == {"st.global.v4.b32"}
        assert resources_of(compiled).spilled_bytes <= 256


@pytest.mark.newest
@pytest.mark.parametrize(
    "call", slow_among(["experts-train", "experts-gpt-oss-train", "lora-fp8"], {"experts-gpt-oss-train"})
)
def test_products_in_training_by_warpgroups_fit_the_gpu(call, launches_of):
    products = [launch for launch in launches_of(call, WITH_WARPGROUPS) if launch.kernel.is_gluon()]
    assert len(products) >= 5
    for kernel, _, _, arguments in products:
        compiled = compile_offline(kernel, 90, arguments)
        assert compiled.metadata.shared <= devices.H100.shared_memory
        assert not leaves_barriers_valid(compiled.asm["ttgir"]) and resources_of(compiled).spilled_bytes <= 256
        assert not re.search(r"st\.global\.b(8|16)", compiled.asm["ptx"])


@pytest.mark.newest
@pytest.mark.parametrize("call", ["layer-qkv", "varlen-short", "norm", "qkv-1"])
def test_a_prepared_launch_has_the_parameters_that_the_kernel_declares(call, launches_of):
    for launch in launches_of(call, WITH_WARPGROUPS):
        compiled = compile_offline(launch.kernel, 90, launch.arguments)
        parameters = parameters_of(compiled, launch.values, lambda tensor: 0, lambda *_: bytes(128))
        assert [len(parameter.data) for parameter in parameters] == parameter_sizes(compiled.asm["ptx"])


def test_the_convolution_walks_its_tokens_in_whole_vectors_and_in_registers(launches_of):
    """The weight's load has another layout than the tokens', and Triton could choose that one for the loop."""
    for kernel, _, _, arguments in launches_of("conv", devices.H100)[:2]:
        compiled = compile_offline(kernel, 90, arguments)
        assert "convert_layout" not in compiled.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
        assert "ld.global.b16" not in compiled.asm["ptx"]
        assert resources_of(compiled).spilled_bytes == 0


def test_the_gates_pipeline_both_weights(launches_of):
    """One load picks between two tensors, and is vectorised only if Triton can follow their alignment through that."""
    kernel, _, _, arguments = launches_of("gating-4096x32", devices.H100)[-1]
    loop = compile_offline(kernel, 90, arguments).asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
    assert "warp_group_dot" in loop and "tt.load" not in loop


def test_the_calls_reach_every_kernel(launches_of):
    """A kernel is a jitted function that returns nothing and that no other one names."""
    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(custom_ops.__path__, "opweld.custom_ops.")
    ]
    jitted = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, triton.JITFunction) and value.fn.__module__ == module.__name__
    }
    called = {function.fn.__globals__.get(name) for function in jitted for name in function.fn.__code__.co_names}
    kernels = {function for function in jitted - called if function.fn.__annotations__["return"] is None}
    launched = {launch.kernel for call in CALLS for launch in launches_of(call, devices.H100)}
    launched |= {
        launch.kernel
        for call in (
            "attention-d128-causal",
            "scaled-row",
            "experts-train",
            "int4-gated-m128",
            *BY_FOUR_WARPGROUPS,
            *LAYERS,
        )
        for launch in launches_of(call, WITH_WARPGROUPS)
    }
    assert [each for each in kernels - launched if each.fn not in interpreter_internals._stand_ins.values()] == []
    assert launched <= kernels
