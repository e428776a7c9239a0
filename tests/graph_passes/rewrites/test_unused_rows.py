import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.graph_passes.matching.values import is_tensor, shape
from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases
from tests.models import VOCABULARY, tiny_model

TOKENS = 40


def block(x, w):
    x = x + F.linear(x.cumsum(1) / 8, w)
    flat = F.layer_norm(x, (16,)).view(-1, 16)
    return x + F.linear(F.silu(F.linear(flat, w)) * F.linear(flat, w.T), w).view_as(x)


def run(program, *arguments, dynamic=False):
    recorder = Recorder()
    compiled = torch.compile(program, backend=recorder, fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        assert_same_behaviour(compiled, program, arguments)
        if dynamic:
            assert_same_behaviour(compiled, program, (arguments[0][:, 3:].clone(), *arguments[1:]))
    assert len(recorder.graphs) == 1
    return recorder


def rows_of_products(recorder):
    """In the order of the graph."""
    names = ("linear", "fused_linear", "fused_gate_up", "fused_moe")
    nodes = [node for node in recorder.graphs[0].graph.nodes if is_tensor(node) and node.op == "call_function"]
    return [shape(node)[:-1] for node in nodes if node.target.__name__.partition(".")[0] in names]


SELECTIONS = {
    "last": lambda x, rows: x[:, -1:, :],
    "first": lambda x, rows: x[:, 0],
    "last-without-its-axis": lambda x, rows: x[..., -1, :],
    "strided": lambda x, rows: x[:, 1:9:4],
    "listed": lambda x, rows: x[:, rows, :],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("select", **cases(SELECTIONS))
def test_the_layers_after_the_last_mixing_compute_only_the_rows_that_are_kept(select, dynamic, randn, device):
    x, w = randn(2, TOKENS, 16, grad=False), randn(16, 16, grad=False) / 4
    rows = torch.tensor([5, -1, 5], device=device)
    torch._dynamo.mark_static(w)
    recorder = run(lambda x, w, rows: F.linear(select(block(x, w), rows), w), x, w, rows, dynamic=dynamic)
    assert recorder.fused["unused_rows"] == 1
    assert dynamic or max(torch.Size(sizes).numel() for sizes in rows_of_products(recorder)) <= 6


def written(x, w):
    y = F.linear(x, w)
    y[:, -1] += y[:, 0]
    return y[:, -1] * 2


NEAR_MISSES = {
    "all-rows-are-returned": lambda x, w: ((y := F.linear(x, w)), y[:, -1] * 2),
    "the-view-is-returned": lambda x, w: F.linear(x, w)[:, -1],
    "channels-are-selected": lambda x, w: F.linear(x, w)[..., :3] * 2,
    "rows-are-mixed": lambda x, w: ((y := F.linear(x, w)) - y.mean(1, keepdim=True))[:, -1] * 2,
    "normalised-together": lambda x, w: F.layer_norm(F.linear(x, w), x.shape[1:])[:, -1] * 2,
    "rows-are-regrouped": lambda x, w: F.linear(x, w).view(TOKENS, 2, 16)[:, -1] * 2,
    "a-term-for-each-position": lambda x, w: (F.linear(x, w) + x[0])[:, -1] * 2,
    "its-own-weight": lambda x, w: F.linear(y := x[0].sin(), y)[-1] * 2,
    "written": written,
}


@pytest.mark.parametrize("program", **cases(NEAR_MISSES))
def test_near_misses_keep_every_row(program, randn):
    recorder = run(program, randn(2, TOKENS, 16, grad=False), randn(16, 16, grad=False))
    assert not recorder.fused["unused_rows"]


def test_training_keeps_every_row(randn):
    report = opweld.explain(lambda x, w: F.linear(x, w)[:, -1] * 2, randn(2, TOKENS, 16), randn(16, 16))
    assert not report.matched["unused_rows"]


@pytest.mark.newest
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "gemma2", "gpt2"])
def test_a_prefill_runs_its_last_layer_on_one_token(family, device):
    model = tiny_model(family, device=device).eval()
    tokens = torch.randint(VOCABULARY, (2, TOKENS), device=device)
    recorder = run(lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits, tokens)
    assert recorder.fused["unused_rows"] == 1
    assert family == "gpt2" or [torch.Size(sizes).numel() for sizes in rows_of_products(recorder)[-4:]] == [2] * 4


@pytest.mark.no_device
@pytest.mark.parametrize(("tokens", "kept", "fused"), [(64, 1, 1), (63, 1, 0), (200, 100, 1), (200, 101, 0)])
def test_it_pays_if_many_rows_are_dropped(tokens, kept, fused):
    x, w = (torch.empty(size, 16, device="meta", dtype=torch.bfloat16) for size in (tokens, 16))
    report = opweld.explain.on("sm_90")(lambda x, w: F.linear(x, w)[:kept] * 2, x, w)
    assert (report.matched["unused_rows"], report.fused["unused_rows"]) == (1, fused)
