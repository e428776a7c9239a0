"""The experts against a loop over tokens, and routing at its edges."""

import math

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.custom_ops.cases import CASES
from tests.graph_passes.harness import assert_same_behaviour

pytestmark = pytest.mark.newest

HIDDEN, WIDTH, EXPERTS = 24, 12, 16


@pytest.fixture
def layer(randn, device):
    def make(tokens):
        ids = torch.rand(tokens, EXPERTS).topk(2).indices.to(device)
        return (
            randn(tokens, HIDDEN),
            randn(EXPERTS, 2 * WIDTH, HIDDEN),
            randn(EXPERTS, HIDDEN, WIDTH),
            randn(tokens, 2),
            ids,
        )

    return make


def token_by_token(x, w13, w2, weights, ids):
    def expert(row, number):
        gate, up = (w13[number] @ row).chunk(2)
        return w2[number] @ (F.silu(gate) * up)

    tokens = zip(x, weights, ids.tolist(), strict=True)
    return torch.stack(
        [sum(w * expert(row, e) for w, e in zip(ws, es, strict=True) if 0 <= e < EXPERTS) for row, ws, es in tokens]
    )


def from_the_parts(x, w13, w2, weights, ids):
    dst_src, src_dst, sizes = opweld.moe_sort(ids, EXPERTS)
    projection = opweld.group_gemm(x[dst_src // ids.shape[1]], w13, sizes)
    return opweld.moe_combine(opweld.group_gemm(opweld.swiglu(*projection.chunk(2, -1)), w2, sizes), weights, src_dst)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("experts", [opweld.fused_moe, from_the_parts])
def test_equals_a_loop_and_skips_ids_of_no_expert(experts, tokens, trains, layer):
    operands = layer(tokens)
    operands[-1][0, 0], operands[-1][-1, 0] = -1, 2**40
    with torch.set_grad_enabled(trains):
        assert_same_behaviour(experts, token_by_token, operands)


def test_no_tokens(layer):
    x, w13, *rest = layer(0)
    out = opweld.fused_moe(x, w13, *rest)
    assert out.shape == (0, HIDDEN) and not torch.autograd.grad(out.sum(), w13)[0].any()
    assert_same_behaviour(opweld.fused_moe, token_by_token, layer(3))


@pytest.mark.parametrize("renormalize", [True, False])
def test_topk_softmax_is_torchs(renormalize, randn, device):
    logits = randn(7, 60, grad=False)
    weights, ids = logits.softmax(-1).topk(4)
    expected = (weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int())
    torch.testing.assert_close(opweld.moe_topk_softmax(logits, 4, renormalize=renormalize), expected)
    given = tuple(map(torch.empty_like, expected))
    opweld.moe_topk_softmax(logits, 4, *given, renormalize)
    torch.testing.assert_close(given, expected)


@pytest.mark.parametrize("padding", [math.nan, -math.inf, math.inf, 0.0])
@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 4, "top_groups": 2}])
def test_a_padding_row_gets_distinct_experts_and_disturbs_no_other(padding, options, randn):
    logits = randn(8, 32, grad=False)
    expected = opweld.moe_route(logits, 8, **options)
    logits[3] = padding
    weights, ids = opweld.moe_route(logits, 8, **options)
    assert ids[3].tolist() == list(range(8)), "ties go to the lower id"
    others = [0, 1, 2, 4, 5, 6, 7]
    assert torch.equal(weights[others], expected[0][others]) and torch.equal(ids[others], expected[1][others])


def test_sort_is_stable_and_puts_unknown_ids_last(device):
    ids = torch.tensor([[2, 0], [-1, 2], [0, 9]], device=device)
    assert [part.tolist() for part in opweld.moe_sort(ids, 3)] == [[1, 4, 0, 3, 2, 5], [2, 0, 4, 3, 1, 5], [2, 0, 2]]


def test_a_float16_gradient_overflows_no_sooner_than_its_routing_weight_makes_it(device):
    x, w13, w2 = (torch.full(shape, 2**-4, device=device).half() for shape in ((2, 16), (1, 32, 16), (1, 16, 16)))
    weights, ids = torch.full((2, 1), 2**-6, device=device), torch.zeros(2, 1, dtype=torch.int64, device=device)
    grads = [
        torch.autograd.grad(experts(x.requires_grad_(), w13, 32 * w2, weights, ids), x, torch.full_like(x, 2**13))
        for experts in (opweld.fused_moe, token_by_token)
    ]
    assert grads[0][0].isfinite().all()
    torch.testing.assert_close(*grads, rtol=4e-3, atol=0)


def test_a_routing_weight_above_one_does_not_overflow_a_float16_activation(device):
    x, w13, w2 = (torch.ones(shape, device=device).half() for shape in ((2, 16), (1, 32, 16), (1, 16, 16)))
    weights, ids = torch.full((2, 1), 2.5, device=device), torch.zeros(2, 1, dtype=torch.int64, device=device)
    w2 = (w2 / 256).requires_grad_()
    opweld.fused_moe(x, 12 * w13, w2, weights, ids).backward(torch.full_like(x, 2**-6))
    torch.testing.assert_close(w2.grad, torch.full_like(w2, 2 * 2.5 * 192**2 / 64))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("quantized", [False, True])
def test_weighted_outputs_past_float16s_range_may_cancel(quantized, tokens, device):
    x, w13, w2 = (torch.ones(shape, device=device).half() for shape in ((tokens, 32), (2, 64, 32), (2, 32, 32)))
    weights = torch.tensor([1024.0, -1023.0], device=device).expand(tokens, 2)
    ids = torch.arange(2, device=device).expand(tokens, 2)
    w13, w2 = (opweld.QuantizedWeight.quantize(w, "int8") if quantized else w for w in (w13 / 2, w2 / 8))
    out = opweld.fused_moe(x, w13, w2, weights, ids)
    torch.testing.assert_close(out, torch.full_like(x, 16 * 16 * 4))


@pytest.mark.parametrize("group_score", ["max", "top2_sum"])
def test_a_nan_logit_is_not_dropped_with_its_group(group_score, device):
    logits = torch.tensor([[-9, math.nan, -9, -9, 1, 2, 3, 4]], device=device)
    weights, ids = opweld.moe_route(logits, 2, score="sigmoid", groups=2, top_groups=1, group_score=group_score)
    assert ids[0, 0] == 1 and weights.isnan().all()


def test_an_unchosen_score_of_zero_has_a_gradient_of_zero(device):
    logits = torch.tensor([[-1000.0, 1.0]], device=device, requires_grad=True)
    for each in (logits, logits.double()):
        weights, _ = opweld.moe_route(each, 1, score="sqrt_softplus", renormalize=False)
        assert torch.autograd.grad(weights.sum(), logits)[0][0, 0] == 0


def test_a_nan_of_either_sign_is_chosen_first(device):
    logits = torch.randn(2, 256, device=device)
    logits[0, 7], logits[1, 9] = torch.tensor([0x7FC00000, -1], dtype=torch.int32).view(torch.float32)
    for route in (CASES["moe_route"].op, CASES["moe_route"].reference):
        assert route(logits, 1, "chosen_softmax")[1].tolist() == [[7], [9]]


@pytest.mark.gpu
def test_nearly_equal_logits_are_ranked_as_torch_ranks_their_softplus():
    case, logits = CASES["moe_route"], torch.randn(64, 256, device="cuda") * 1e-6
    assert torch.equal(case.op(logits, 8, "sqrt_softplus")[1], case.reference(logits, 8, "sqrt_softplus")[1])
