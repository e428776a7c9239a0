"""Runs a program eagerly and rewritten, and holds the two to the same outputs, strides, side effects and gradients."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opweld.graph_passes.driver import rewrite
from opweld.graph_passes.options import Options

ALWAYS = {"opweld.policy": "always"}

# Error in the 2-norm, relative to the eager tensor. In 16 bits both sides round at every step, eager more often.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4 * 2**-10, torch.bfloat16: 4 * 2**-7, torch.float64: 1e-6}


@dataclass(eq=False)
class Recorder:
    """A backend that fuses every match, keeps what it did, and runs the graph without generating code."""

    functionalize: bool = True
    fused: Counter = field(default_factory=Counter)
    reasons: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    def rewrite_options(self, *_):
        return Options.parse(options=ALWAYS)

    def __call__(self, module, inputs, **_):
        report = rewrite(module, self.rewrite_options())
        # This raises if Dynamo is to trace again with a float made constant, and then the attempt does not count.
        compiled = torch._dynamo.lookup_backend("aot_eager")(module, inputs) if self.functionalize else module.forward
        self.fused += report.fused
        self.reasons += [site.reason for site in report.declined]
        self.graphs.append(module)
        return compiled

    def calls(self, name):
        """The nodes that call `torch.ops.opweld.<name>`, or the tensor method of that name."""
        op = getattr(torch.ops.opweld, name, None)
        targets = (op, op.default) if op else (name,)
        modules = [module for graph in self.graphs for module in graph.modules()]
        return [node for module in modules for node in module.graph.nodes if node.target in targets]

    def argument(self, op, name):
        """What the one call of an opweld op passes for a parameter."""
        (node,) = self.calls(op)
        names = [parameter.name for parameter in node.target._schema.arguments]
        argument = (dict(zip(names, node.args, strict=False)) | node.kwargs)[name]
        return argument.meta["example_value"] if isinstance(argument, torch.fx.Node) else argument


def observe(program, args=(), kwargs=None, parameters=()):
    """The outputs of one call on copies of the arguments, what it left in those, and all gradients."""
    leaves = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
    outputs = [leaf for leaf in tree_leaves(program(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    # Not the inputs' seed: along its own input, a norm's gradient is all rounding.
    generator = torch.Generator().manual_seed(1)
    roots = [output for output in outputs if output.requires_grad]
    cotangents = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
    sources = [tensor for tensor in (*leaves, *parameters) if tensor.requires_grad]
    gradients = torch.autograd.grad(roots, sources, cotangents, materialize_grads=True) if roots else ()
    arguments = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    return outputs, arguments, gradients


def assert_close(actual, expected, precision=None):
    """Compares two lists of tensors. Those that are zero but for rounding are judged on the scale of the rest."""
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    floats = [e for e in expected if e.is_floating_point() and e.numel()]
    floor = 0.01 * max((e.detach().double().nan_to_num(0, 0, 0).norm() for e in floats), default=0)
    for a, e in zip(actual, expected, strict=True):
        if not e.is_floating_point():
            assert torch.equal(a, e)
        elif not torch.equal(a, e):
            error = (a.detach().double() - e.detach().double()).norm() / max(e.detach().double().norm(), floor)
            assert error <= max(TOLERANCES[e.dtype], TOLERANCES[precision or e.dtype]), f"relative error {error:.1e}"


def assert_same_behaviour(compiled, program, args=(), kwargs=None, precision=None):
    parameters = list(program.parameters()) if isinstance(program, torch.nn.Module) else ()
    expected = observe(program, args, kwargs, parameters)
    actual = observe(compiled, args, kwargs, parameters)
    for ours, eagers in zip(actual, expected, strict=True):
        assert_close(ours, eagers, precision)
    for ours, eagers in zip(actual[0], expected[0], strict=True):
        assert _strides(ours) == _strides(eagers)
        assert ours.requires_grad == eagers.requires_grad


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check(program, *args, fused, declined=None, precision=None, dynamic=False, functionalize=True, **kwargs):
    """Asserts which sites fuse, that the rest have a reason containing `declined`, and that nothing else changes."""
    recorder = Recorder(functionalize)
    compiled = torch.compile(program, backend=recorder, fullgraph=True, dynamic=dynamic)
    assert_same_behaviour(compiled, program, args, kwargs, precision)
    assert recorder.fused == Counter(fused), (recorder.fused, recorder.reasons)
    assert bool(recorder.reasons) == bool(declined), recorder.reasons
    assert all(declined in reason for reason in recorder.reasons), recorder.reasons
    return recorder


def ops_run(function, *args, **kwargs):
    """The opweld ops that one call dispatches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args, **kwargs)
    return {event.name.removeprefix("opweld::") for event in profile.events() if event.name.startswith("opweld::")}


def launches(code):
    """What the code that Inductor generated launches, in order: an op's name, or "" for a kernel of Inductor's."""
    lines = [line for line in code[code.rindex("def call(") :].splitlines() if not line.lstrip().startswith("#")]
    calls = [line for line in lines if ".direct(" in line or "_fused_" in line.partition("(")[0]]
    return ["".join(re.findall(r"\bopweld[._](\w+?)(?:\.default|_at_\w+)\.direct", line)) for line in calls]


@contextlib.contextmanager
def cacheable():
    """One node that torch does not trust would keep its whole graph out of the compile cache."""
    torch._dynamo.utils.counters.clear()
    yield
    counts = torch._dynamo.utils.counters["aot_autograd"]
    assert counts["autograd_cache_hit"] + counts["autograd_cache_miss"] and not counts["autograd_cache_bypass"]


def replaying(model):
    torch._dynamo.utils.counters.clear()
    return torch.compile(model, backend="opweld", mode="reduce-overhead", fullgraph=True)


def assert_graphs_were_recorded():
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def cases(table):
    """Arguments for `pytest.mark.parametrize`, from a dict of cases by name."""
    return {"argvalues": table.values(), "ids": table.keys()}
