"""A layer's trace is copied only where tracing would have given the same graph, with the same guards."""

import copy
from collections import Counter
from dataclasses import dataclass, field

import peft
import pytest
import torch
from torch import nn

import opweld
from opweld.graph_passes import capture
from opweld.graph_passes.compat.torch_internals import current_trace, storage_ids
from opweld.graph_passes.matching.examples import tensors_in
from opweld.graph_passes.options import Options
from opweld.graph_passes.repeats import traces
from opweld.graph_passes.repeats.tracing import equal_layers_traced_once
from opweld.graph_passes.report import Report
from tests.graph_passes.harness import ALWAYS, cases
from tests.hf.support import assert_generates_alike, prompt
from tests.marks import slow_among
from tests.models import CONFIGS, tiny_model

pytestmark = pytest.mark.newest


@pytest.fixture
def copies(monkeypatch):
    """The layers whose calls were copied."""
    made, repeat = [], traces.Trace.repeat

    def note(trace, tracer, call, paths):
        made.append(int(call.layer.index))
        return repeat(trace, tracer, call, paths)

    monkeypatch.setattr(traces.Trace, "repeat", note)
    return made


@dataclass(eq=False)
class Transcriber:
    """A backend that writes down what Dynamo gives it, in a form that is free of the nodes' names."""

    shares: bool = True
    graphs: list = field(default_factory=list)
    guards: set = field(default_factory=set)
    report: Report = field(default_factory=Report)

    def rewrite_options(self, *_):
        return Options.parse(options=ALWAYS | {"opweld.share_layers": self.shares})

    def __call__(self, module, inputs, **_):
        names, memories, lines = {}, {}, []
        for node in module.graph.nodes:
            if node.op == "placeholder":
                names[node] = node.meta["grapharg"].source.name, node.meta.get("tensor_dict")
                continue
            names[node] = len(lines)
            examples = tensors_in([each.meta.get("example_value") for each in (*node.all_input_nodes, node)])
            layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad) for x in examples]
            shared = [memories.setdefault(key, len(memories)) for x in examples for key in storage_ids(x)]
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), names.get)
            lines.append(str((node.op, node.target, arguments, layouts, shared)))
        self.graphs.append(lines)
        guards = [guard for guard in current_trace().guards_context.dynamo_guards if guard.name.startswith("L[")]
        self.guards |= {(guard.name, guard.create_fn_name().replace("CONSTANT", "EQUALS")) for guard in guards}
        capture.hand_over(self.report)
        return module.forward


def deep(family, device, layers=4, **overrides):
    sizes = {"n_layer" if "n_layer" in CONFIGS[family] else "num_hidden_layers": layers}
    for name in {"layer_types", "mlp_layer_types"} & CONFIGS[family].keys():
        sizes |= {name: CONFIGS[family][name] * layers, "num_hidden_layers": 2 * layers}
    return tiny_model(family, device=device, **sizes | overrides)


def assert_traces_alike(plain, device, monkeypatch, cache="16-bit"):
    results, backends = [], [Transcriber(shares=False), Transcriber()]
    for backend in backends:
        torch.compiler.reset()
        monkeypatch.setattr("opweld.hf.steps.backend", backend)
        results.append(opweld.accelerate(copy.deepcopy(plain), cache).generate(**prompt(9, device, new=2)))
    traced, copied = backends
    assert len(copied.graphs) == 2
    assert copied.graphs == traced.graphs
    assert vars(copied.report) == vars(traced.report)
    assert not sorted(traced.guards - copied.guards)
    assert torch.equal(*results)


FAMILIES = ["llama", "qwen3_5_text", "gemma2", "gpt_oss", "qwen3_moe", "deepseek_v3", "gpt2", "bloom", "deepseek_v4"]


@pytest.mark.parametrize("family", slow_among(FAMILIES, set(FAMILIES[1:])))
def test_the_graph_and_the_guards_are_those_of_tracing(family, device, copies, monkeypatch):
    assert_traces_alike(deep(family, device), device, monkeypatch)
    assert copies


@pytest.mark.slow
def test_with_adapters_and_with_quantized_weights_and_caches(device, copies, monkeypatch):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    assert_traces_alike(peft.get_peft_model(deep("llama", device), lora).eval(), device, monkeypatch)
    assert copies.count(3) == 2
    packed = deep("llama", device, head_dim=64, hidden_size=128, intermediate_size=128, dtype=torch.bfloat16)
    opweld.quantize(packed, "int8")
    assert_traces_alike(packed, device, monkeypatch, "int8-group64")
    assert copies.count(3) == 4


def test_a_deep_model_is_traced_for_a_few_layers_and_notices_a_change_in_any(device, copies, monkeypatch):
    monkeypatch.setattr("opweld.hf.steps.backend", backend := Transcriber())
    plain = deep("llama", device, layers=6)
    ours = opweld.accelerate(copy.deepcopy(plain))
    for length in (9, 12):
        assert_generates_alike(ours, plain, **prompt(length, device, new=2))
    assert len(backend.graphs) == 2
    assert Counter(copies) >= Counter(2 * [3, 4, 5])

    copies.clear()
    for model in (ours, plain):
        model.model.layers[4].self_attn.scaling = 3.0
    assert_generates_alike(ours, plain, **prompt(9, device, batch=3, new=2))  # The batch becomes a symbol.
    assert len(backend.graphs) == 4
    assert 5 in copies and 4 not in copies


class Slot:
    def __init__(self):
        self.total = torch.randn(4)


class Layer(nn.Module):
    def __init__(self, index, more):
        super().__init__()
        self.layer_idx, self.more, self.scale = index, more, 0.5
        self.notes = {"name": f"layer {index}", "sign": "+"}
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, state):
        y = self.second(self.first(x).tanh()) * self.scale + state.slots[self.layer_idx].total.add_(x)
        return self.more(self, y if self.notes["sign"] == "+" else -y, state).sin()


class State:
    def __init__(self):
        self.slots, self.gains, self.count, self.seen = [Slot() for _ in range(6)], [1, 1, 1, 1, 2, 1], 0, []


class Stack(nn.Module):
    def __init__(self, more=lambda layer, y, state: y, between=lambda model, index, state: None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(index, more) for index in range(6)), between

    def forward(self, x, state):
        for index, layer in enumerate(self.layers):
            self.between(self, index, state)
            x = layer(x, state)
        return x


@torch.no_grad()
def assert_runs_alike(model, compiled=None):
    compiled = torch.compile(model, backend=Transcriber()) if compiled is None else compiled
    x, theirs = torch.randn(4), State()
    ours, plain = copy.deepcopy(theirs), copy.deepcopy(model)
    with equal_layers_traced_once():
        actual = compiled(x, ours)
    torch.testing.assert_close(actual, plain(x, theirs))
    effects = [[state.count, state.seen, [slot.total for slot in state.slots]] for state in (ours, theirs)]
    torch.testing.assert_close(*effects)
    return compiled


def count(layer, y, state):
    state.count += 1
    return y * state.count


def remember(layer, y, state):
    state.seen.append(y)
    return y


def interrupt(layer, y, state):
    torch._dynamo.graph_break()
    return y


BODIES = {
    "nothing": (lambda layer, y, state: y, [2, 3, 4, 5]),
    "a scale by the index": (lambda layer, y, state: y / (layer.layer_idx + 1), []),
    "the index as an operand": (lambda layer, y, state: torch.add(*(y, layer.layer_idx)), []),
    "a branch on its parity": (lambda layer, y, state: -y if layer.layer_idx % 2 else y, []),
    "a branch on its truth": (lambda layer, y, state: -y if layer.layer_idx else y, []),
    "its name": (lambda layer, y, state: y * int(layer.notes["name"][-1]), []),
    "a comparison": (lambda layer, y, state: -y if layer.layer_idx >= 4 else y, [2, 3]),
    "a table by the index": (lambda layer, y, state: y * state.gains[layer.layer_idx], [2, 3, 5]),
    "the first layer's slot": (lambda layer, y, state: y + state.slots[0].total, [3, 4, 5]),
    "the second layer's slot": (lambda layer, y, state: y + state.slots[1].total, [3, 4, 5]),
    "the previous layer's slot": (lambda layer, y, state: y + state.slots[layer.layer_idx - 1].total, []),
    "a counter": (count, []),
    "a list that grows": (remember, []),
    "a graph break": (interrupt, []),
}


@pytest.mark.parametrize(("more", "copied"), **cases(BODIES))
def test_what_a_layer_does_with_its_index_and_its_surroundings(more, copied, copies):
    assert_runs_alike(Stack(more))
    assert copies == copied


CHANGES = {
    "a setting": lambda layer: setattr(layer, "scale", 2.0),
    "a string": lambda layer: layer.notes.update(sign="-"),
    "a function": lambda layer: setattr(layer, "more", lambda layer, y, state: -y),
    "a class": lambda layer: setattr(layer, "first", nn.LayerNorm(4)),
    "no bias": lambda layer: setattr(layer.second, "bias", None),
    "a shape": lambda layer: setattr(layer.second, "bias", nn.Parameter(torch.ones(1))),
    "a tie": lambda layer: setattr(layer, "second", layer.first),
    "a hook": lambda layer: layer.first.register_forward_hook(lambda _, args, y: -y),
    "a forward": lambda layer: setattr(layer.first, "forward", torch.neg),
}


@pytest.mark.parametrize("change", **cases(CHANGES))
def test_a_layer_that_only_looks_equal_is_traced(change, copies):
    model = Stack()
    change(model.layers[4])
    assert_runs_alike(model)
    assert copies == [2, 3, 5]


LATER = {name: change for name, change in CHANGES.items() if name not in ("a hook", "a tie")}  # Dynamo misses those.
LATER["an index"] = lambda layer: setattr(layer, "layer_idx", 0)


@pytest.mark.parametrize("change", **cases(LATER))
def test_a_copy_is_guarded(change, copies):
    model = Stack()
    compiled = assert_runs_alike(model)
    assert 4 in copies
    change(model.layers[4])
    assert_runs_alike(model, compiled)


def test_a_float_that_has_been_seen_to_vary(copies):
    model = Stack()
    compiled = assert_runs_alike(model)
    for scale in (2.0, 3.0):
        for layer in model.layers:
            layer.scale = scale
        assert_runs_alike(model, compiled)
    assert copies[:4] == [2, 3, 4, 5]


def rescale(model, index, state):
    if index == 0:
        model.layers[4].scale = 3.0


def recount(model, index, state):
    if index == 3:
        state.count = 7


@pytest.mark.parametrize(("between", "copied"), [(rescale, [2, 3, 5]), (recount, [2, 5])])
def test_what_the_model_assigns_during_the_call_is_seen(between, copied, copies):
    assert_runs_alike(Stack(lambda layer, y, state: y + state.count, between))
    assert copies == copied


def test_weights_that_only_some_layers_share(copies):
    model = Stack()
    for layer in model.layers[1:4]:
        layer.first.weight = model.layers[0].first.weight
    assert_runs_alike(model)
    assert 3 in copies and 4 not in copies


def test_other_backends_and_gradients_are_left_alone(copies):
    model = Stack()
    assert_runs_alike(model, torch.compile(model, backend="eager"))
    with equal_layers_traced_once():
        torch.compile(model, backend=Transcriber())(torch.randn(4), State()).sum().backward()
    assert not copies and all(weight.grad is not None for weight in model.parameters())
