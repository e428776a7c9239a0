"""The layers of `torch.nn` that reach the graph as one call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld
from opweld.graph_passes.matching.calls import spelling_of
from tests.graph_passes.harness import ALWAYS, Recorder, assert_same_behaviour, cases, check
from tests.graph_passes.rewrites.test_attention_masks import given

B, H, Q, K, E = 2, 4, 18, 21, 32
ONE = {"attention": 1}
COMPOSITES = {"multi_head_attention_forward", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


class Calling(nn.Module):
    """`call(layer, ...)`, as a module whose parameters' gradients are compared. No bias is 0, and no gain is 1."""

    def __init__(self, layer, call, device):
        super().__init__()
        self.layer, self.call = layer.to(device), call
        for parameter in layer.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)

    def forward(self, *args):
        return self.call(self.layer, *args)


def composites_in(recorder):
    return [node for module in recorder.graphs for node in module.graph.nodes if spelling_of(node) in COMPOSITES]


def padding(length, device):
    return torch.arange(length, device=device) >= torch.tensor([[length], [length - 5]], device=device)


def future(x, keys=Q):
    return torch.ones(Q, keys, dtype=torch.bool, device=x.device).triu(1)


def attention(mha, *args, **kwargs):
    return mha(*args, **{"need_weights": False} | kwargs)[0]


FIRST, KEYS = {"batch_first": True}, {"mask": (B, 1, 1, K)}
CALLS = {
    "self": (FIRST, lambda m, x, y, pad: attention(m, x, x, x), {}),
    "weights asked for and unused": (FIRST, lambda m, x, y, pad: m(x, y, y, pad)[0], KEYS),
    "sequence first": (
        {},
        lambda m, x, y, pad: attention(m, x.transpose(0, 1) * 2, *[y.transpose(0, 1)] * 2, pad),
        KEYS,
    ),
    "the query is the key": (FIRST, lambda m, x, y, pad: attention(m, x, x, x * 2), {}),
    "three sources": (FIRST | {"bias": False}, lambda m, x, y, pad: attention(m, x, y, y * 2, pad), KEYS),
    "kdim and vdim": (
        FIRST | {"kdim": 8, "vdim": 24},
        lambda m, x, y, pad: attention(m, x, y[..., :8], y[..., 8:]),
        {},
    ),
    "unbatched": (FIRST, lambda m, x, y, pad: attention(m, x[1], y[1], y[1], pad[1]), {"mask": (1, 1, 1, K)}),
    "additive padding": (FIRST, lambda m, x, y, pad: attention(m, x, y, y, y[..., 0]), KEYS),
    "the causal hint": (
        FIRST,
        lambda m, x, y, pad: attention(m, x, x, x, attn_mask=x[0, :, :Q], is_causal=True),
        {"causal": True},
    ),
    "the hint, which weights override": (
        FIRST,
        lambda m, x, y, pad: m(x, x, x, attn_mask=x[0, :, :Q], is_causal=True)[0],
        {"mask": (1, 1, Q, Q)},
    ),
    "causal and padding": (
        FIRST,
        lambda m, x, y, pad: attention(m, x, y, y, pad, attn_mask=future(x, K)),
        KEYS | {"causal": True},
    ),
    "a mask for each head": (
        FIRST,
        lambda m, x, y, pad: attention(m, x, y, y, attn_mask=x[0, :, :K] * x[1, :8, :1, None]),
        {"mask": (B, H, Q, K)},
    ),
    "extra keys": (
        FIRST | {"add_bias_kv": True, "add_zero_attn": True},
        lambda m, x, y, pad: attention(m, x, y, y, pad),
        {"mask": (B, 1, 1, K + 2)},
    ),
    "nothing to see": (FIRST, lambda m, x, y, pad: attention(m, x, y, y, pad | pad[:, -1:]), KEYS),
    "updated in place": (FIRST, lambda m, x, y, pad: attention(m, x, x, x).mul_(2), {}),
}


@pytest.mark.newest
@pytest.mark.parametrize(("settings", "call", "expected"), **cases(CALLS))
def test_multi_head_attention(settings, call, expected, randn, device):
    model = Calling(nn.MultiheadAttention(E, H, **settings), call, device)
    recorder = check(model, randn(B, Q, E), randn(B, K, E), padding(K, device), fused=ONE, functionalize=False)
    assert given(recorder) == [expected] and not composites_in(recorder)


@pytest.mark.parametrize("averages", [True, False])
@pytest.mark.parametrize("batched", [True, False])
def test_weights_that_are_used_are_eagers(averages, batched, randn, device):
    def call(mha, *args):
        x, y, pad = args if batched else (each[1] for each in args)
        return mha(x, y, y, pad, attn_mask=future(x, K), average_attn_weights=averages)

    model = Calling(nn.MultiheadAttention(E, H, **FIRST), call, device)
    operands = (randn(B, Q, E), randn(B, K, E), padding(K, device))
    check(model, *operands, fused={}, declined="also used elsewhere", functionalize=False)


def test_static_keys_and_values(randn):
    def program(x, weight, k, v):
        settings = {"need_weights": False, "static_k": k, "static_v": v}
        return F.multi_head_attention_forward(
            x, x, x, E, H, weight, None, None, None, False, 0.0, weight[:E], None, **settings
        )[0]

    check(program, randn(Q, B, E), randn(3 * E, E), randn(B * H, K, E // H), randn(B * H, K, E // H), fused=ONE)


@pytest.mark.parametrize("weights", [False, True])
def test_torchs_fused_attention(weights, randn, device):
    def call(m, x, pad):
        parameters = (m.in_proj_weight, m.in_proj_bias, m.out_proj.weight, m.out_proj.bias)
        return torch._native_multi_head_attention(x, x, x, E, H, *parameters, pad, weights, True, 1)[: 1 + weights]

    outcome = {"fused": {}, "declined": "also used elsewhere"} if weights else {"fused": ONE}
    with torch.no_grad():
        model = Calling(nn.MultiheadAttention(E, H), call, device)
        assert not composites_in(check(model, randn(B, Q, E), padding(Q, device), **outcome))


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(E, H, 48, **{"dropout": 0.0} | FIRST | settings)


LAYERS = {
    "plain": ({}, lambda m, x, pad: m(x), {}),
    "padding": ({"norm_first": True, "activation": "gelu"}, lambda m, x, pad: m(x, None, pad), {"mask": (B, 1, 1, Q)}),
    "causal": ({"activation": "gelu"}, lambda m, x, pad: m(x, future(x)), {"causal": True}),
    "both": ({"norm_first": True}, lambda m, x, pad: m(x, future(x), pad), {"causal": True, "mask": (B, 1, 1, Q)}),
    # In inference torch reads this bias as a mask.
    "a bias": ({}, lambda m, x, pad: m(x, future(x) * x[0, :, :Q].detach()), {"mask": (1, 1, Q, Q)}),
}


@pytest.mark.newest
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("settings", "call", "expected"), **cases(LAYERS))
def test_encoder_layers(settings, call, expected, trains, randn, device):
    model = Calling(encoder_layer(**settings), call, device).train(trains)
    recorder = Recorder(functionalize=False)
    with torch.set_grad_enabled(trains):
        operands = (randn(B, Q, E, grad=trains), padding(Q, device))
        assert_same_behaviour(torch.compile(model, backend=recorder, fullgraph=True), model, operands)
    assert (recorder.fused["attention"], recorder.fused["norm"]) == (1, 2)
    assert given(recorder) == [expected] and not composites_in(recorder)


@pytest.mark.newest
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_whole_transformer(trains, randn, device):
    def call(model, x, y):
        return model(x, y, tgt_mask=model.generate_square_subsequent_mask(y.shape[1], y.device), tgt_is_causal=True)

    model = Calling(nn.Transformer(E, H, 1, 1, 48, 0.0, **FIRST), call, device).train(trains)
    recorder = Recorder(functionalize=False)
    # torch cannot trace its fused encoder layer with dynamic shapes.
    compiled = torch.compile(model, backend=recorder, fullgraph=True, dynamic=trains)
    with torch.set_grad_enabled(trains):
        for batch, source, target in ((B, K, Q), (3, 25, 19))[: 1 + trains]:
            assert_same_behaviour(compiled, model, (randn(batch, source, E), randn(batch, target, E)))
    assert given(recorder) == [{}, {"causal": True}, {}]


def test_autocast(randn, device):
    def call(mha, x, pad):
        with torch.autocast(device, torch.bfloat16):
            return attention(mha, x, x, x, pad)

    model = Calling(nn.MultiheadAttention(E, H, **FIRST), call, device)
    recorder = check(model, randn(B, Q, E), padding(Q, device), fused=ONE, precision=torch.bfloat16)
    assert recorder.argument("flash_attention", "q").dtype == torch.bfloat16


@pytest.mark.parametrize("trains", [False, True])
def test_dropout_is_for_training(trains, randn, device):
    model, recorder = Calling(nn.MultiheadAttention(E, H, 0.25), attention, device).train(trains), Recorder(False)
    torch.compile(model, backend=recorder)(*[randn(Q, B, E)] * 3)
    assert [call.kwargs.get("dropout_p") for call in recorder.calls("flash_attention")] == [0.25 if trains else None]


def test_a_call_stays_whole_where_eagers_random_numbers_are_asked_for(randn, device):
    model = Calling(nn.MultiheadAttention(E, H), attention, device)
    with torch._inductor.config.patch(fallback_random=True):
        assert composites_in(check(model, *[randn(Q, B, E)] * 3, fused={}))


def test_a_users_function_of_the_same_name_stays(randn):
    @torch.compiler.allow_in_graph
    def multi_head_attention_forward(*args):
        return args[0] * 2, None

    def program(x, weight):
        return multi_head_attention_forward(x, x, x, E, H, weight, None, None, None, False, 0.0, weight[:E], None)[0]

    assert composites_in(check(program, randn(Q, B, E), randn(3 * E, E), fused={}))


def test_explain_sees_inside_an_encoder():
    with torch.device("meta"), torch.no_grad():
        encoder = nn.TransformerEncoder(encoder_layer(dtype=torch.bfloat16), 2).eval()
        x, pad = torch.empty(B, 512, E, dtype=torch.bfloat16), torch.empty(B, 512, dtype=torch.bool)
        report = opweld.explain.on("sm_90")(encoder, x, src_key_padding_mask=pad)
    assert (report.matched["attention"], report.matched["norm"]) == (2, 4)


def test_through_inductor(randn, device):
    model = Calling(encoder_layer(), lambda layer, x, pad: layer(x, None, pad), device).eval()
    with torch.no_grad():
        compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
        assert_same_behaviour(compiled, model, (randn(B, Q, E, grad=False), padding(Q, device)))
