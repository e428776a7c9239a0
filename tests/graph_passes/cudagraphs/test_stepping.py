"""Decode steps are replayed from the backend's own CUDA graphs."""

import copy

import pytest
import torch
import transformers

from opweld.graph_passes.cudagraphs import stepping
from opweld.graph_passes.repeats.sizes import resident
from tests.graph_passes.harness import cases, replaying
from tests.models import tiny_model

pytestmark = pytest.mark.newest


class Counter(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 8))
        self.weight, self.step = torch.nn.Parameter(torch.randn(8, 8)), forward

    def forward(self, x):
        return self.step(self, x)


def accumulate(model, x):
    return model.total.add_(x @ model.weight) * 2, x.sum(0)


PROGRAMS = {
    "updates a buffer": (accumulate, True),
    "updates nothing": (lambda model, x: model.total + x, False),
    "updates its argument": (lambda model, x: model.total.add_(x.mul_(2)) + 1, False),
    "returns the buffer": (lambda model, x: model.total.add_(x)[0], False),
    "returns a view of its argument": (lambda model, x: (model.total.add_(x) + 1, x[1]), False),
    "returns two views of one result": (lambda model, x: (model.total.add_(x) + 1).chunk(2), False),
    "returns a broadcast": (lambda model, x: model.total.add_(x).sum().expand(3), False),
    "returns much": (lambda model, x: model.total.add_(x).repeat(1 << 19, 2), False),
}


def steps_found(function, *args, dynamic=False, **kwargs):
    found = []

    def backend(module, inputs):
        found.append(stepping.step_of(module.graph))
        return module.forward

    torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args, **kwargs)
    return [step is not None for step in found]


@pytest.mark.parametrize(("forward", "is_step"), **cases(PROGRAMS))
@torch.no_grad()
def test_which_graphs_are_steps(forward, is_step):
    assert steps_found(Counter(forward), torch.randn(4, 8)) == [is_step]


def test_gradients_and_varying_sizes_are_left_to_torch():
    assert steps_found(Counter(lambda model, x: model.total.add_(x) @ model.weight), torch.randn(4, 8)) == [False]
    with torch.no_grad():
        summing = Counter(lambda model, x: model.total.add_(x.sum(0)) + 1)
        assert steps_found(summing, torch.randn(5, 8), dynamic=True) == [False]


@torch.no_grad()
def test_sizes_may_vary_if_they_are_a_resident_tensors():
    total, x = resident(torch.zeros(5, 8)), torch.randn(5, 8)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    assert steps_found(lambda total, x: total.add_(x) + 1, total, x) == [True]
    assert steps_found(lambda total, x: total.add_(x.sum(0)) + 1, total, x) == [False]


@torch.no_grad()
def test_a_models_decode_step_is_one():
    model, tokens = tiny_model("llama"), torch.ones(1, 4, dtype=torch.int64)
    cache = transformers.StaticCache(model.config, 16)
    model(tokens, past_key_values=cache)
    assert steps_found(model, tokens[:, :1].clone(), past_key_values=cache) == [True]


@pytest.mark.gpu
@torch.no_grad()
def test_replays_keep_results_and_follow_addresses_and_streams(recordings):
    models = [Counter(accumulate).cuda() for _ in range(2)]
    twins, compiled = copy.deepcopy(models), [replaying(model) for model in models]
    other = replaying(lambda x: x @ x.T)  # torch records this one, and frees cuBLAS's workspace as it does
    actual, expected = [], []
    for call in range(12):
        x, which, version = (
            torch.randn(33, device="cuda")[call % 2 :][:32].view(4, 8),
            call % 2,
            models[0].total._version,
        )
        stream = torch.cuda.Stream() if call > 8 else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            actual.append(compiled[which](x))
        torch.cuda.current_stream().wait_stream(stream)
        expected.append(twins[which](x))
        other(x.clone())
        assert (models[0].total._version > version) == (which == 0)
    torch.testing.assert_close(actual, expected)
    assert len(recordings) == 2


@pytest.mark.gpu
@torch.no_grad()
def test_each_replay_draws_new_random_numbers(recordings):
    compiled = replaying(Counter(lambda model, x: model.total.add_(x) + torch.rand_like(x)).cuda())
    draws = torch.stack([compiled(torch.zeros(4, 8, device="cuda")) for _ in range(5)])
    assert len(draws.unique(dim=0)) == 5
    assert len(recordings) == 1
