import copy

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.graph_passes.recording import recorded_rewrites
from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, assert_same_behaviour, cases, check
from tests.models import padded_batch, tiny_model

V, ONE = 37, {"cross_entropy": 1}


@pytest.fixture
def operands(randn, device):
    return randn(2, 3, 8), randn(V, 8), torch.tensor([0, 36, -100, 5, 5, 7], device=device)


def logits(x, w):
    return F.linear(x, w).view(-1, V)


SPELLINGS = {
    "plain": lambda x, w, t: F.cross_entropy(logits(x, w), t),
    "module": lambda x, w, t: torch.nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)(logits(x, w), t),
    "bias": lambda x, w, t: F.cross_entropy(F.linear(x, w, w[:, 0]).flatten(0, 1), t, reduction="none"),
    "another ignored": lambda x, w, t: F.cross_entropy(logits(x, w), t.clamp(min=0), ignore_index=5),
    "temperature": lambda x, w, t: F.cross_entropy(logits(x, w) / 0.7, t),
    "softcap": lambda x, w, t: F.cross_entropy((3 * torch.tanh(F.linear(x, w) / 2)).view(-1, V), t),
}


@pytest.mark.parametrize("program", **cases(SPELLINGS))
def test_spellings(program, operands):
    check(program, *operands, fused=ONE)


@pytest.mark.usefixtures("either_path")
@torch.no_grad()
def test_an_ignored_token_may_be_nan_and_a_class_may_be_ruled_out(operands):
    x, w, t = operands
    x[0, 2], bias = torch.nan, torch.zeros_like(w[:, 0])
    bias[1:4] = -torch.inf

    def program(x, w, bias, t):
        return F.cross_entropy(F.linear(x, w, bias).view(-1, V), t)

    recorder = Recorder()
    torch.testing.assert_close(torch.compile(program, backend=recorder)(x, w, bias, t), program(x, w, bias, t))
    assert recorder.fused == ONE


def test_one_graph_serves_all_lengths(randn, device):
    recorder, program = Recorder(), SPELLINGS["plain"]
    compiled = torch.compile(program, backend=recorder, fullgraph=True, dynamic=True)
    for length in (3, 11):
        target = torch.arange(2 * length, device=device)
        assert_same_behaviour(compiled, program, (randn(2, length, 8), randn(V, 8), target))
    assert recorder.fused == ONE


def test_under_autocast(operands, device):
    with torch.autocast(device, torch.bfloat16):
        check(SPELLINGS["plain"], *operands, fused=ONE, precision=torch.bfloat16)


def test_a_target_out_of_range_still_fails(randn):
    """On the CPU, since a failed assertion would end a GPU's context."""
    recorder = Recorder()
    with pytest.raises(RuntimeError, match="out of range"):
        torch.compile(SPELLINGS["plain"], backend=recorder)(torch.ones(1, 8), torch.ones(V, 8), torch.tensor([V]))
    assert recorder.fused == ONE


DECLINED = {
    "logits returned": (lambda x, w, t: (F.cross_entropy(z := logits(x, w), t), z), "used elsewhere"),
    "class weights": (lambda x, w, t: F.cross_entropy(logits(x, w), t, w[:, 0].detach().abs()), "class weights"),
    "soft targets": (lambda x, w, t: F.cross_entropy(logits(x, w), x.new_ones(6, V) / V), "probabilities"),
    "rounded": (lambda x, w, t: F.cross_entropy(logits(x, w).half().float(), t), "rounds to"),
    "negative cap": (lambda x, w, t: F.cross_entropy(-2 * logits(x, w).tanh(), t), "not positive"),
    "rows regrouped": (lambda x, w, t: F.cross_entropy(F.linear(x, w).view(3, -1), t[:3]), None),
    "rows shifted": (lambda x, w, t: F.cross_entropy(logits(x, w)[1:], t[:-1]), None),
    "classes first": (lambda x, w, t: F.cross_entropy(F.linear(x, w), x.new_zeros(2, V, dtype=t.dtype)), None),
}


@pytest.mark.parametrize(("program", "reason"), **cases(DECLINED))
def test_near_misses(program, reason, operands):
    check(program, *operands, fused={}, declined=reason, functionalize=False)


@pytest.mark.parametrize("family", ["gemma2", "cohere", "bert"])
def test_the_loss_of_a_model(family, device):
    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model(family, num_hidden_layers=1, device=device)

        def forward(self, **inputs):
            return self.model(**inputs, labels=inputs["input_ids"]).loss

    model, recorder = Loss(), Recorder(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    assert_same_behaviour(compiled, model, kwargs=padded_batch(device=device))
    assert recorder.fused["cross_entropy"] == 1


def test_accelerate_with_the_loss_only(device):
    eager = tiny_model("gpt2", n_layer=1, device=device)
    batch = padded_batch(device=device)
    others = ["attention", "norm", "embedding"]
    ours = opweld.accelerate(copy.deepcopy(eager), options=ALWAYS | {"opweld.disable": others}, loss_only=True)
    with recorded_rewrites() as report:
        outputs = [model(**batch, labels=batch["input_ids"], use_cache=False) for model in (ours, eager)]
    assert report.fused == ONE and outputs[0].logits is None
    results = [
        [out.loss, *torch.autograd.grad(out.loss, list(model.parameters()))]
        for out, model in zip(outputs, (ours, eager), strict=True)
    ]
    assert_close(*results)
    assert torch.equal(copy.deepcopy(ours)(**batch).logits, eager(**batch).logits)
