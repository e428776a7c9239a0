"""Attention with dropout, with a learnt bias and with wide heads."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check
from tests.graph_passes.test_models import Logits
from tests.models import padded_batch, tiny_model

B, H, S, ONE = 2, 3, 16, {"attention": 1}


@pytest.fixture
def qkv(randn):
    return tuple(randn(B, H, S, S) for _ in "qkv")


def written_out(q, k, v, rate):
    return F.dropout((q @ k.mT / 4).softmax(-1), rate) @ v


def sdpa(q, k, v, rate):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=rate)


@pytest.mark.parametrize("program", [written_out, sdpa])
def test_dropout_keeps_its_rate_and_each_site_draws_for_itself(program, qkv, device):
    """With the identity for values, the output is the weights after dropout."""
    (q, k, _), recorder = qkv, Recorder()
    eye = torch.eye(S, device=device).repeat(B, H, 1, 1)
    twice = torch.compile(lambda: [program(q, k, eye, 0.25) for _ in range(2)], backend=recorder, fullgraph=True)
    first, second = twice()
    assert recorder.fused == {"attention": 2} and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    expected = (q @ k.mT / 4).softmax(-1) * (first != 0) / 0.75
    torch.testing.assert_close(first, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (q, k)) for out in (first, expected)))


def test_dropout_stays_where_eagers_random_numbers_are_asked_for(qkv):
    with torch._inductor.config.patch(fallback_random=True):
        check(lambda *qkv: written_out(*qkv, 1.0), *qkv, fused={}, declined="fallback_random")


BIASED = {
    "for each head": lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v,
    "scaled, for each key": lambda q, k, v, bias: ((q @ k.mT + bias[:, :1]) / 4).softmax(-1) @ v,
    "under a mask": lambda q, k, v, bias: (q @ k.mT + bias).masked_fill(bias[0] > 1, -torch.inf).softmax(-1) @ v,
    "sdpa": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias.expand(B, H, S, S)),
}


@pytest.mark.parametrize("program", **cases(BIASED))
def test_a_learnt_bias(program, qkv, randn):
    check(program, *qkv, randn(H, S, S), fused=ONE)


def test_equal_biases_keep_their_own_histories(qkv, randn):
    def program(q, k, v, bias):
        with torch.no_grad():
            frozen = bias + bias
        return sum(F.scaled_dot_product_attention(q, k, v, mask) for mask in (frozen, bias + bias))

    check(program, *qkv, randn(B, H, S, S), fused={"attention": 2})


@pytest.mark.parametrize(("queries", "grad"), [(S, True), (1, False)])
def test_wide_heads(queries, grad, randn):
    operands = (randn(1, 2, length, 520, grad=grad) for length in (queries, S, S))
    recorder = check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *operands, fused=ONE)
    assert recorder.calls("flash_attention")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gemma_4_has_wide_heads_in_its_global_layers(attention, device):
    model = Logits(tiny_model("gemma4_text", attention=attention, device=device))
    sites = {"attention": 2, "mlp": 4, "linear": 2, "norm": 18, "rope": 2, "embedding": 2}
    recorder = check(model, **padded_batch(device=device), fused=sites, functionalize=False)
    assert [call.args[0].meta["example_value"].shape[3] for call in recorder.calls("flash_attention")] == [16, 512]


@pytest.mark.parametrize(("family", "rate"), [("bert", "attention_probs_dropout_prob"), ("gpt2", "attn_pdrop")])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_models_train_with_their_dropout(family, rate, attention, device):
    model, recorder = tiny_model(family, attention=attention, device=device, **{rate: 0.2}).train(), Recorder(False)
    torch.compile(lambda **batch: model(**batch, use_cache=False).logits, backend=recorder)(
        **padded_batch(device=device)
    )
    assert [call.kwargs["dropout_p"] for call in recorder.calls("flash_attention")] == [0.2, 0.2]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_t5_learns_its_position_bias(attention, device):
    class Encoder(transformers.T5EncoderModel):
        def forward(self, **inputs):
            return super().forward(**inputs).last_hidden_state

    sizes = {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, attn_implementation=attention)
    model, recorder = Encoder(config).to(device).train(), Recorder(functionalize=False)
    assert_same_behaviour(torch.compile(model, backend=recorder), model, kwargs=padded_batch(device=device))
    assert recorder.fused["attention"] == 2, recorder.reasons
