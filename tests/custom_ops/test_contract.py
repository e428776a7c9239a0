"""What every op promises, checked from its entry in the table of cases."""

from functools import partial
from unittest import mock

import hypothesis
import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.case import KERNEL_DTYPES
from opweld.testing.accuracy import (
    assert_meets_contract,
    in_float64,
    results_of,
    with_gradients,
)
from opweld.testing.capture import assert_repeats, assert_replays
from opweld.testing.fuzzing import assert_sound
from tests.custom_ops import gpus
from tests.custom_ops.drawing import every_op, every_op_with_slow, for_samples

# The ops with the most paths get the most batches of examples. Batches are separate tests so that they run in parallel.
BATCHES = {"flash_attention": 3, "fused_moe": 2, "cache_attention": 3}
# A gpu with two multiprocessors makes small inputs take the paths of large ones, such as persistent loops.
STAND_INS = (devices.H100, gpus.RTX_3090, devices.DeviceInfo(90, 2, devices.H100.shared_memory, 1 << 16))
# These run the kernels and the glue of others, whose compilation and replay are tested.
COMPOSED = (
    *("varlen_attention", "typhoon_mla", "paged_mla", "fused_moe_step"),
    *("marlin_w4a16", "marlin_w8a16", "quantized_group_gemm", "quantized_moe"),
)
# Its samples need hundreds of rows. The quick tests have its training in `test_scaled_on_hopper.py`.
SLOW_TO_INTERPRET = ("fp8_moe_forward",)
SLOW_TO_REPEAT = (
    *SLOW_TO_INTERPRET,
    *("sparse_attn_sharedkv", "gated_mlp"),
    *("flash_attention", "summarize_mask", "kv_quant_sparse_attn_sharedkv", "kv_quant_sparse_attn_sharedkv_metadata"),
    *("layer_norm", "add_layer_norm", "moe_pack", "nms_padded", "sparse_mla", "indexer_topk", "ssm_chunk_scan"),
)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "batch"),
    [
        pytest.param(name, batch, marks=[pytest.mark.slow] * (name in SLOW_TO_INTERPRET))
        for name in CASES
        for batch in range(BATCHES.get(name, 1))
    ],
)
def test_kernel_meets_the_accuracy_contract(name, batch, dtype, device):
    def check(arguments, draw):
        with mock.patch.object(devices, "stand_in", draw.choice(*STAND_INS)):
            assert_meets_contract(CASES[name], arguments, differentiate=draw.choice(True, True, False))

    # The interpreter is slow, and takes nearly the same paths for every dtype. A GPU compiles each one differently.
    examples = 12 if dtype == torch.bfloat16 or torch.cuda.is_available() else 6
    for_samples(CASES[name], dtype, device, examples, check, salt=batch)


@pytest.mark.long
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@every_op
def test_many_calls_with_extreme_values_and_in_a_cuda_graph(case, dtype, device):
    for_samples(case, dtype, device, 70, lambda arguments, draw: assert_sound(case, draw, arguments), salt="long")


def with_fp8_widened(function):
    def widened(value):
        return value.float() if torch.is_tensor(value) and value.dtype == torch.float8_e4m3fn else value

    return lambda *arguments, **options: function(*map(widened, arguments), **options)


@every_op
def test_opcheck(case, device, monkeypatch):
    """Only the check of what is written and aliased depends on the kernel, so the others are spared the interpreter."""
    if case.name.startswith(("scaled_", "fp8_")):  # opcheck compares and sums with calls that take no FP8.
        monkeypatch.setattr(torch, "allclose", with_fp8_widened(torch.allclose))
        monkeypatch.setattr(torch.Tensor, "sum", with_fp8_widened(torch.Tensor.sum))

    def check(arguments, draw):
        # opcheck cannot copy some empty tensors. The accuracy test has those.
        hypothesis.assume(all(value.numel() for value in arguments.values() if torch.is_tensor(value)))
        opcheck = partial(torch.library.opcheck, case.op, (), with_gradients(case, arguments))
        opcheck(test_utils="test_schema")
        with mock.patch.dict("os.environ", TRITON_INTERPRET="0"):
            opcheck()

    for_samples(case, torch.bfloat16, device, 3, check)


@every_op_with_slow(*COMPOSED, *SLOW_TO_INTERPRET, "sparse_attn_sharedkv", "lora_linear", "gated_mlp")
def test_compiles_to_one_graph_with_the_same_bits(case, device):
    def check(arguments, draw):
        torch.compiler.reset()
        compiled = torch.compile(lambda **arguments: case.op(**arguments), fullgraph=True)
        torch.testing.assert_close(
            results_of(compiled, case, arguments, True), results_of(case.op, case, arguments, True), rtol=0, atol=0
        )

    for_samples(case, torch.bfloat16, device, 2, check)


@every_op
def test_float64_runs_the_reference_and_its_backward_op(case, device):
    def check(arguments, draw):
        arguments = in_float64(arguments, case.stored)
        torch.testing.assert_close(
            results_of(case.op, case, arguments, True), results_of(case.reference, case, arguments, True)
        )

    for_samples(case, torch.float32, device, 12, check)


@every_op_with_slow(*COMPOSED, *SLOW_TO_REPEAT)
def test_a_repeated_signature_gives_the_same_bits(case, device):
    for_samples(case, torch.bfloat16, device, 4, lambda arguments, draw: assert_repeats(case, arguments), salt="replay")


@pytest.mark.gpu
@every_op
def test_cuda_graph_captured_cold_replays_on_new_data(case):
    for_samples(case, torch.bfloat16, "cuda", 3, lambda arguments, draw: assert_replays(case, arguments), salt="graph")
