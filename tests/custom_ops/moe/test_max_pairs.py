"""Under expert parallelism most ids name another rank's experts, and `max_pairs` spares their rows."""

import pytest
import torch

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.moe.experts import ops
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.testing.accuracy import assert_meets_contract, poisoned_allocations, results_of
from tests.custom_ops.gemm.eight_bit import experts_call
from tests.custom_ops.moe.bounded import bounded_case, pairs_in

TOKENS, TOP_K, EXPERTS, HIDDEN, WIDTH = 24, 4, 3, 64, 32


def layer(randn, dtype, own=0.2):
    """Some tokens have no expert here, and some have one twice."""
    shapes = {"x": (TOKENS, HIDDEN), "w13": (EXPERTS, 2 * WIDTH, HIDDEN), "w2": (EXPERTS, HIDDEN, WIDTH)}
    shapes |= {"topk_weights": (TOKENS, TOP_K), "b13": (EXPERTS, 2 * WIDTH), "b2": (EXPERTS, HIDDEN)}
    call = {name: randn(*shape, dtype=dtype, grad=False) / 4 for name, shape in shapes.items()}
    ids = torch.randint(EXPERTS, (TOKENS, TOP_K)).where(torch.rand(TOKENS, TOP_K) < own, -1)
    return call | {"topk_ids": ids.to(call["x"].device)}


def quantized(call, format):
    w13, w2 = (opweld.QuantizedWeight.quantize(call[name], format) for name in ("w13", "w2"))
    return call | {"w13": w13.data, "w2": w2.data, "w13_layout": w13.layout, "w2_layout": w2.layout, "width": WIDTH}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spare", [0, 5])
def test_a_layer_and_its_gradients_meet_the_contract(dtype, spare, randn):
    call = layer(randn, dtype)
    assert_meets_contract(bounded_case(pairs_in(call) + spare), call)


def test_no_pair_gives_zeros(randn):
    with poisoned_allocations():
        found = results_of((case := bounded_case(0)).op, case, layer(randn, torch.bfloat16, own=0), True)
    assert len(found) == 7 and not any(result.any() for result in found.values())


@pytest.mark.parametrize(("interleaved", "own"), [(False, 0.2), (True, 0.2), (False, 0)])
def test_quantised_weights_meet_the_contract(interleaved, own, randn):
    call = quantized(layer(randn, torch.bfloat16, own), "int8") | {"interleaved": interleaved}
    assert_meets_contract(CASES["quantized_moe"], call | {"max_pairs": pairs_in(call)})


def test_activations_in_8_bits_meet_the_contract(randn):
    call = experts_call(randn, "fp8", False, 40, 272, 128)
    assert_meets_contract(CASES["quantized_moe"], call | {"max_pairs": pairs_in(call)}, differentiate=False)


@pytest.mark.parametrize("format", [None, "int8"])
def test_no_kernel_gets_a_row_for_every_pair(format, randn):
    call, run, most = layer(randn, torch.bfloat16), Launch.run, []
    case = CASES["quantized_moe"] if format else bounded_case(pairs_in(call))
    call = quantized(call, format) | {"max_pairs": pairs_in(call)} if format else call

    def note(launch):
        tensors = [each for each in launch.arguments.values() if torch.is_tensor(each) and each.dim() == 2]
        most.extend(len(each) for each in tensors if each.shape[1] >= WIDTH)
        run(launch)

    with intercepted_launches(note):
        results_of(case.op, case, call, True)
    assert max(most) == max(pairs_in(call), TOKENS) < TOKENS * TOP_K // 3


@pytest.mark.parametrize("max_pairs", [-1, TOKENS * TOP_K + 1])
def test_a_bound_that_cannot_be_is_refused(max_pairs, randn):
    with pytest.raises(ValueError, match=f"max_pairs is {max_pairs}"):
        ops.fused_moe_forward.overload(**layer(randn, torch.bfloat16), max_pairs=max_pairs)
