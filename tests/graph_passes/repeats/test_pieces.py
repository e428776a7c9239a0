"""The repeats in a graph are compiled once, and compute what the whole graph would."""

import copy
import functools
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld
from opweld.graph_passes.compat.inductor_internals import Inductor
from opweld.graph_passes.cudagraphs import stepping
from opweld.graph_passes.repeats import compiling
from tests.graph_passes.harness import ALWAYS, assert_close, assert_same_behaviour, cacheable, cases
from tests.hf.support import assert_generates_alike, prompt, twins
from tests.models import padded_batch, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once]


@pytest.fixture
def compiled(monkeypatch):
    """The number of nodes in each graph that Inductor would be given. They are run without generating code."""
    sizes = []

    def compile_eagerly(inductor, module, inputs):
        sizes.append(sum(node.op.startswith("call") for node in module.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    monkeypatch.setattr(Inductor, "compile", compile_eagerly)
    return sizes


class Block(nn.Module):
    def __init__(self, more):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 16), nn.Linear(8, 8), nn.LayerNorm(8)
        self.register_buffer("total", torch.zeros(8))
        self.more, self.scale = more, 0.5

    def forward(self, x, table):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return self.more(self, x + self.down(F.silu(gate) * up).tanh() * self.scale, table)


class Stack(nn.Module):
    def __init__(self, more=lambda block, x, table: x, depth=12, make_table=torch.cos):
        super().__init__()
        self.blocks, self.make_table = nn.ModuleList(Block(more) for _ in range(depth)), make_table

    def forward(self, x):
        table, states = self.make_table(x), []
        for block in self.blocks:
            states.append(x := block(x, table))
        return x.sum(), [state.mT for state in states]


def under_autocast(block, x, table):
    with torch.autocast(x.device.type, enabled=False):
        return block.down(x)


PROGRAMS = {
    "plain": Stack,
    "a shared table": lambda: Stack(lambda block, x, table: x * table),
    "a transposed table": lambda: Stack(lambda block, x, t: x * t, make_table=lambda x: x.mT.contiguous().mT.cos()),
    "a broadcast table": lambda: Stack(lambda block, x, t: x * t, make_table=lambda x: x.sum(0).expand_as(x)),
    "a buffer that is updated": lambda: Stack(lambda block, x, table: x + block.total.add_(x.mean(0))),
    "an input that is updated": lambda: Stack(lambda block, x, t: x + t.mul_(0.5), make_table=lambda x: x[0]),
    "sizes": lambda: Stack(lambda block, x, table: x.view(2 * len(table), 4).flip(1).view_as(table) / (len(x) + 1)),
    "a change of mode": lambda: Stack(under_autocast),
}


@pytest.mark.parametrize("make", **cases(PROGRAMS))
@torch.no_grad()
def test_a_few_pieces_serve_all_layers_and_lengths(make, compiled, randn, device):
    plain = make().to(device)
    ours = copy.deepcopy(plain)
    run = torch.compile(ours, backend="opweld", fullgraph=True)
    for rows in (5, 7, 9):
        assert_same_behaviour(run, plain, (randn(rows, 8, grad=False),))
    assert_close(list(ours.buffers()), list(plain.buffers()))
    assert len(compiled) in (2 * 3, 2 * 4)  # The first layer differs if the table is a view of its input.


WHOLE = {
    "few layers": (lambda: Stack(depth=3), {}),
    "an intermediate that every layer updates": (lambda: Stack(lambda block, x, table: x + table.mul_(0.5)), {}),
    "a layout that changes in place": (lambda: Stack(lambda block, x, table: x.clone().unsqueeze_(0)[0]), {}),
    "the option": (Stack, {"opweld.share_layers": False}),
    "freezing": (Stack, {"freezing": True}),
}


@pytest.mark.parametrize(("make", "options"), **cases(WHOLE))
@torch.no_grad()
def test_graphs_that_stay_whole(make, options, compiled, randn, device):
    model = make().to(device)
    assert_same_behaviour(torch.compile(model, backend="opweld", options=options), model, (randn(5, 8, grad=False),))
    assert len(compiled) == 1


def test_a_graph_that_needs_a_gradient_stays_whole(compiled, randn, device):
    model = Stack().to(device)
    assert_same_behaviour(torch.compile(model, backend="opweld"), model, (randn(5, 8),))
    assert len(compiled) == 1


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="share_layers must be True or False, got 'no'"):
        opweld.accelerate(tiny_model("llama"), options={"opweld.share_layers": "no"})


def misalign(block):
    block.up.weight.data = F.pad(block.up.weight.data.flatten(), (1, 0))[1:].view(16, 8)


ODD = {
    "a constant": lambda block: setattr(block, "scale", 2.0),
    "strides": lambda block: setattr(block.down.weight, "data", block.down.weight.data.T),
    "alignment": misalign,
    "wiring": lambda block: setattr(block, "more", lambda block, x, table: table - x),
}


@pytest.mark.parametrize("change", **cases(ODD))
@torch.no_grad()
def test_a_layer_that_only_looks_equal_gets_its_own_code(change, compiled, randn, device):
    model = Stack(lambda block, x, table: x - table, depth=20).to(device)
    change(model.blocks[9])
    assert_same_behaviour(torch.compile(model, backend="opweld"), model, (randn(5, 8, grad=False),))
    assert len(compiled) == 4


@pytest.mark.parametrize("family", ["llama", pytest.param("bert", marks=pytest.mark.slow)])
@torch.no_grad()
def test_what_is_compiled_does_not_grow_with_the_depth(family, compiled, device):
    batch = padded_batch(device=device) | {"use_cache": False}
    for depth in (6, 8):
        torch.compiler.reset()
        model = tiny_model(family, device=device, num_hidden_layers=depth)
        assert_close([torch.compile(model, backend="opweld", options=ALWAYS)(**batch).logits], [model(**batch).logits])
    assert len(compiled) == 6 and compiled[:3] == compiled[3:]


@torch.no_grad()
def test_inductors_code_is_cached_and_called_without_wrappers(randn, device, monkeypatch):
    unwrapped, run_and_unwrap = [], compiling.run_and_unwrap

    def note(*arguments):
        results, code = run_and_unwrap(*arguments)
        unwrapped.append(code is not None)
        return results, code

    monkeypatch.setattr(compiling, "run_and_unwrap", note)
    plain = Stack(lambda block, x, table: x * table + block.total.add_(x[0])).to(device)
    ours = copy.deepcopy(plain)
    run, total = torch.compile(ours, backend="opweld", dynamic=False), ours.blocks[5].total
    with cacheable():
        for _ in range(3):
            version = total._version
            assert_same_behaviour(run, plain, (randn(5, 8, grad=False),))
            assert total._version > version
    assert unwrapped == [True, True]


@dataclass
class StandInStepper:
    compiled: object
    step: stepping.Step
    captures: list
    calls: list = field(default_factory=list)

    def run(self, *inputs):
        self.calls.append(inputs)
        return self.compiled(*inputs)


@pytest.mark.no_device
@pytest.mark.parametrize("refused", [None, 1])
@torch.no_grad()
def test_a_step_is_recorded_whole_if_inductor_approves_of_every_piece(refused, monkeypatch):
    pieces, calls = [], []

    def judge(inductor, module, inputs):
        pieces.append(module)
        return module if len(pieces) - 1 == refused else torch._inductor.compile_fx.cudagraphify(module)

    monkeypatch.setattr(Inductor, "compile", judge)
    monkeypatch.setattr(stepping, "DEVICES", ("cpu",))
    monkeypatch.setattr(stepping, "_Stepper", functools.partial(StandInStepper, calls=calls))
    plain = Stack(lambda block, x, table: x + block.total.add_(x[0]))
    ours, x = copy.deepcopy(plain), torch.randn(5, 8)
    step = torch.compile(lambda x: ours(x)[0], backend="opweld", mode="reduce-overhead")
    assert_close([step(x), step(x)], [plain(x)[0], plain(x)[0]])
    assert (len(pieces), len(calls)) == (3, 2 if refused is None else 0)


def test_a_deep_model_generates(compiled, device):
    ours, plain = twins("llama", device, options=ALWAYS | {"triton.cudagraphs": False}, num_hidden_layers=8)
    for length in (19, 7):
        assert_generates_alike(ours, plain, **prompt(length, device))
    assert len(compiled) == 2 * 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "period"), [("llama", None), ("qwen3_5_text", ["linear_attention", "full_attention"])]
)
def test_all_the_pieces_of_a_step_are_in_one_cuda_graph(family, period, recordings, caplog):
    layers = {"num_hidden_layers": 12} | ({"layer_types": period * 6} if period else {})
    with caplog.at_level("INFO", "opweld"):
        ours, plain = twins(family, "cuda", options=ALWAYS, **layers)
        for length in (19, 40):
            inputs = prompt(length, "cuda", new=8) | {"return_dict_in_generate": True, "output_logits": True}
            actual, expected = (model.generate(**inputs).logits for model in (ours, plain))
            assert_close(actual, expected, precision=torch.float16)  # Rounding grows with the depth.
    assert len(recordings) == 1
    assert sum("pieces of a graph" in message for message in caplog.messages) == 2
