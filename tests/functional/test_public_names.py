"""Each name in an `__all__` is typed and documented, and a function that wraps an op stands in for it everywhere."""

import inspect
import pickle
import pydoc
import re

import pytest
import torch

import opweld
from opweld.custom_ops.cases import CASES
from tests import reference

PUBLIC = {name: value for module in reference.PUBLIC_MODULES for name, value in reference.exports(module).items()}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
WRAPPERS = {name: function for name, function in FUNCTIONS.items() if "__signature__" in vars(function)}


def test_every_public_module_is_listed():
    exported = [getattr(opweld, name) for name in opweld.__all__]
    assert {each.__name__ for each in exported if inspect.ismodule(each)} <= set(reference.PUBLIC_MODULES)


@pytest.mark.parametrize("name", PUBLIC)
def test_help_shows_a_typed_signature_and_a_docstring(name):
    public = PUBLIC[name]
    assert public.__module__.startswith("opweld")
    assert public.__doc__.splitlines()[0] in pydoc.render_doc(public, renderer=pydoc.plaintext)
    signature = inspect.signature(public)
    assert all(parameter.annotation is not parameter.empty for parameter in signature.parameters.values())
    assert inspect.isclass(public) or signature.return_annotation is not signature.empty
    assert list(signature.parameters) != ["args", "kwargs"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_lists_only_parameters_that_exist(name):
    section = re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(FUNCTIONS[name]), re.MULTILINE)
    items = re.findall(r"^    ([\w, ]+): ", section[1], re.MULTILINE) if section else []
    listed = {each for item in items if not item.startswith(" ") for each in item.split(", ")}
    assert listed <= set(inspect.signature(FUNCTIONS[name]).parameters)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_pickled_by_name(name):
    assert pickle.loads(pickle.dumps(FUNCTIONS[name])) is FUNCTIONS[name]


def test_a_wrapper_shows_its_ops_schema():
    assert len(WRAPPERS) >= 47
    for name, function in WRAPPERS.items():
        schema = getattr(torch.ops.opweld, name).default._schema
        taken = [(each.name, each.default_value, each.has_default_value()) for each in schema.arguments]
        shown = [
            (each.name, None if each.default is each.empty else each.default, each.default is not each.empty)
            for each in inspect.signature(function).parameters.values()
        ]
        assert shown == taken, name
        assert inspect.unwrap(function) is function


def test_a_summary_is_a_docstrings_first_line():
    assert [name for name, case in CASES.items() if "Args:" in case.summary] == []


def test_wrappers_compile_whole_and_do_not_share_a_limit_on_recompiling(randn):
    torch.compiler.reset()
    targets, x = [], randn(3, 8, grad=False)

    def backend(module, inputs):
        targets.extend(node.target for node in module.graph.nodes if node.op == "call_function")
        return module.forward

    names = ("relu", "gelu", "silu", "softmax")
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in names:
            compiled = torch.compile(getattr(opweld, name), backend=backend, fullgraph=True)
            assert torch.equal(compiled(input=x), getattr(torch.ops.opweld, name)(x))
    assert targets == [getattr(torch.ops.opweld, name).default for name in names]


def test_a_compiled_function_notices_another_wrapper(randn):
    apply, x = torch.compile(lambda function, x: function(x), backend="eager", fullgraph=True), randn(5, grad=False)
    for function in (opweld.relu, opweld.sigmoid):
        assert torch.equal(apply(function, x), function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_a_wrapper_is_exported_as_its_op(strict, randn):
    class Norm(torch.nn.Module):
        def forward(self, x):
            return opweld.rms_norm(x, None, eps=1e-6)

    program = torch.export.export(Norm(), (randn(3, 8, grad=False),), strict=strict)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.opweld.rms_norm.default]


def test_rope_cache_append_passes_each_keyword_to_its_op(randn, device):
    q, k, v = (randn(2, 2, 3, 16, grad=False) for _ in range(3))
    cos, sin = (randn(3, 4, grad=False) for _ in range(2))
    gains = {name: randn(16, grad=False) for name in ("q_norm_weight", "k_norm_weight")}
    start, counts = torch.tensor([1, 4], device=device), torch.tensor([3, 1], device=device)
    options = {"counts": counts, "layout": "interleaved", "rotary_dim": 8, "eps": 0.5, "weight_offset": 1.0, **gains}
    results = []
    for function in (opweld.rope_cache_append, torch.ops.opweld.rope_cache_append):
        cache = q.new_zeros(2, 2, 8, 16), q.new_zeros(2, 2, 8, 16)
        results.append((function(q, k, v, cos, sin, *cache, start, None, None, None, **options), *cache))
    torch.testing.assert_close(*results, rtol=0, atol=0)
