"""transformers' own spellings are covered, in whichever release is installed, by test_models.py."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import opweld
from tests.graph_passes.harness import Recorder, cases, check

T, E, K, H, WIDTH = 11, 4, 2, 64, 32
ONE = {"moe": 1}


@pytest.fixture
def layer(randn, device):
    def make(dtype=torch.float32, ids=range(E)):
        shapes = [(T, H), (E, 2 * WIDTH, H), (E, H, WIDTH), (E, H), (T, K)]
        tensors = [(randn(*shape, dtype=dtype, grad=False) / 4).requires_grad_() for shape in shapes]
        return *tensors, torch.randint(ids.start, ids.stop, (T, K)).to(device)

    return make


def swiglu(projected):
    gate, up = projected.chunk(2, dim=-1)
    return F.silu(gate) * up


def batched(
    x,
    w13,
    w2,
    b2,
    weights,
    ids,
    gating=swiglu,
    select=lambda ids: ids,
    down_ids=lambda ids: ids,
    tiled=False,
    total=None,
):
    ids = select(ids.reshape(-1))
    rows = x.repeat(K, 1) if tiled else x.repeat_interleave(K, dim=0)
    hidden = gating(torch.bmm(w13[ids], rows.unsqueeze(-1)).squeeze(-1))
    out = torch.bmm(hidden[:, None], w2.mT[down_ids(ids)]).squeeze(1) + b2[ids]
    return (out.view(T, K, H) * weights[..., None]).sum(1, dtype=total)


def grouped(x, w13, w2, b2, weights, ids, token=lambda order: order // K, unsort=torch.argsort, sort_weights=True):
    experts, order = ids.flatten().sort()
    ends = torch.histc(experts.float(), bins=E, min=0, max=E - 1).cumsum(0, dtype=torch.int32)
    hidden = swiglu(F.grouped_mm(x[token(order)], w13.mT, offs=ends))
    out = F.grouped_mm(hidden, w2.mT, offs=ends) + b2[experts]
    out = out * (weights.flatten()[order] if sort_weights else weights.flatten())[:, None]
    return out[unsort(order)].view(T, K, H).sum(dim=1)


BATCHED = {
    "plain": (batched, range(E)),
    "empty experts": (batched, range(1, 2)),
    "negative ids count from the end": (batched, range(-E, E)),
    "ids clamped into range": (partial(batched, select=lambda ids: ids.clamp(0, E - 1)), range(-2, E + 2)),
    "interleaved": (partial(batched, gating=lambda y: F.gelu(y[:, ::2]) * y[:, 1::2]), range(E)),
}


@pytest.mark.parametrize(("program", "ids"), **cases(BATCHED))
def test_batched(program, ids, layer):
    check(program, *layer(ids=ids), fused=ONE)


def test_grouped(layer):
    check(grouped, *layer(torch.bfloat16), fused=ONE)


@pytest.mark.parametrize("index", [-E - 1, E])
@pytest.mark.parametrize("program", [batched, grouped])
def test_an_id_out_of_range_still_fails(program, index, layer):
    """On the CPU, since a failed assertion would end a GPU's context."""
    *operands, ids = (operand.detach().cpu() for operand in layer(torch.bfloat16))
    ids[3, 1], recorder = index, Recorder()
    with pytest.raises(IndexError):
        program(*operands, ids)
    with pytest.raises(RuntimeError, match="the id of an expert is out of range"):
        torch.compile(program, backend=recorder)(*operands, ids)
    assert recorder.fused == ONE


def test_autocast(layer, device):
    def program(*operands):
        with torch.autocast(device, torch.bfloat16):
            return batched(*operands)

    recorder = check(program, *layer(), fused=ONE, precision=torch.bfloat16)
    assert recorder.argument("fused_moe", "w13").dtype == torch.bfloat16


def test_a_fused_router_feeds_the_experts_directly(layer):
    def program(x, w13, w2, b2, *_):
        weights, ids = x[:, :E].float().softmax(-1).topk(K)
        return batched(x, w13, w2, b2, weights.to(x.dtype), ids, select=lambda ids: ids.clamp(0, E - 1))

    recorder = check(program, *layer(torch.bfloat16), fused=ONE | {"router": 1})
    (route,), (experts,) = recorder.calls("moe_route"), recorder.calls("fused_moe")
    assert [operand.args for operand in experts.args[3:5]] == [(route, 0), (route, 1)]
    assert not recorder.calls("to")


@pytest.mark.parametrize("experts", [batched, grouped])
def test_a_routers_ids_need_no_check(experts, layer):
    def program(x, w13, w2, b2, *_):
        logits, ids = x[:, :E].float().topk(K)
        return experts(x, w13, w2, b2, logits.softmax(-1).to(x.dtype), ids)

    recorder = check(program, *layer(torch.bfloat16), fused=ONE | {"router": 1})
    assert not recorder.calls("any") and not recorder.calls("remainder")


@pytest.mark.parametrize("chooses", [True, False])
def test_a_users_call_of_the_router_is_trusted_only_if_it_chooses_the_ids(chooses, layer):
    def program(x, w13, w2, b2, _, ids):
        weights, ids = opweld.moe_route(x[:, :E], K, "softmax", False, None, ids=None if chooses else ids)
        return batched(x, w13, w2, b2, weights, ids)

    recorder = check(program, *layer(ids=range(-E, E)), fused=ONE)
    assert bool(recorder.calls("any")) != chooses


@torch.no_grad()
def test_a_decode_step_takes_in_its_norm_and_its_residual(layer):
    def program(x, *rest):
        return x + batched(F.rms_norm(x, (H,), eps=0.1), *rest)

    recorder = check(program, *layer(), fused=ONE)
    assert recorder.argument("fused_moe_step", "eps") == 0.1
    assert recorder.argument("fused_moe_step", "residual") is not None


@pytest.mark.parametrize("select", [lambda ids: ids, lambda ids: ids.clamp(0, E - 1)], ids=["wrapped", "clamped"])
def test_a_routers_ids_that_are_overwritten_may_be_out_of_range(select, layer):
    def program(x, w13, w2, b2, weights, _):
        ids = x[:, :E].detach().topk(K).indices
        ids[0] = -1
        return batched(x, w13, w2, b2, weights, ids, select=select)

    check(program, *layer(), fused=ONE)


# Where the experts stay, the activation inside them is still a site of its own.
NEAR_MISSES = {
    "tiled tokens": (partial(batched, tiled=True), None, 1),
    "other experts on the way down": (partial(batched, down_ids=lambda ids: ids.flip(0)), None, 1),
    "up first": (partial(batched, gating=lambda y: F.silu(y[:, WIDTH:]) * y[:, :WIDTH]), "gate first", 1),
    "no gate": (partial(batched, gating=lambda y: y[:, :WIDTH].relu()), "activation", 0),
    "other tokens": (partial(grouped, token=lambda order: order % T), "tokens are copied", 1),
    "sorted twice": (partial(grouped, unsort=lambda order: order), "put back in order", 1),
    "weights unsorted": (partial(grouped, sort_weights=False), "weighting", 1),
}


@pytest.mark.parametrize(("program", "reason", "activations"), **cases(NEAR_MISSES))
def test_near_misses(program, reason, activations, layer):
    check(program, *layer(torch.bfloat16), fused={"glu": activations}, declined=reason, functionalize=False)


@torch.no_grad()
def test_a_sum_in_integers_is_no_site(layer):
    check(partial(batched, total=torch.int32), *layer(), fused={"glu": 1})
