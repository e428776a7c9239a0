"""The stand-ins for models' loops, on transformers' gated delta rule."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_next import modeling_qwen3_next as modeling

import opweld
from opweld.hf.patches import probing, stand_ins
from tests.graph_passes.harness import Recorder, check

pytestmark = pytest.mark.newest

NAMES = ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"]
# Of the two, this one is quick to trace.
RECURRENT = NAMES[1]
(TORCH_CODE,) = {
    site.function.torch_code
    for site in stand_ins._sites
    if (site.function.module, site.function.name) == (modeling, RECURRENT)
}


@pytest.fixture
def tokens(randn):
    q, k, v, g, beta = (randn(1, 2, 2, *channels, grad=False) for channels in ((16,), (16,), (16,), (), ()))
    return q, k, v, -g.abs(), beta.sigmoid()


def calling(name=RECURRENT, module=modeling, **settings):
    return lambda *tokens: getattr(module, name)(*tokens, use_qk_l2norm_in_kernel=True, **settings)


def module_with(function, name=RECURRENT):
    module = ModuleType(f"{__name__}.{id(function)}")
    setattr(module, name, function)
    stand_ins.stand_in(module)
    return module


@pytest.mark.parametrize("name", NAMES)
def test_the_rule_becomes_an_op(name, tokens, randn):
    program = calling(name, initial_state=randn(1, 2, 16, 16, grad=False), output_final_state=True)
    assert check(program, *tokens, fused={"gated_delta": 1}).calls("recurrent_gated_delta_rule")


def test_other_backends_get_the_models_own_code(tokens):
    program, graphs = calling(), []
    check(program, *tokens, fused={"gated_delta": 1}, functionalize=False)
    torch.compile(program, backend=lambda module, inputs: graphs.append(module) or module, fullgraph=True)(*tokens)
    assert "opweld" not in graphs[0].code


@pytest.mark.parametrize("name", NAMES)
def test_a_state_that_is_no_tensor_runs_the_rule_itself(name, tokens):
    calls = []
    state = SimpleNamespace(attend=lambda *arguments: calls.append(arguments) or (arguments[2], None))
    assert calling(name, initial_state=state)(*tokens)[0] is tokens[2]
    assert calls == [(*tokens, True)]


def test_explain_reports_the_site(tokens, monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    assert opweld.explain(calling(), *tokens).fused == {"gated_delta": 1}
    monkeypatch.delenv("OPWELD_POLICY")
    (site,) = opweld.explain(calling(), *(x.cpu() for x in tokens)).declined
    assert (site.kind, "modeling_qwen3_next.py" in site.source) == ("gated_delta", True)
    assert "not on an NVIDIA GPU" in site.reason


def test_the_kind_can_be_disabled(tokens, monkeypatch, caplog):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module.forward)
    options = {"opweld.policy": "always", "opweld.disable": ["gated_delta"]}
    with caplog.at_level("INFO", "opweld"):
        torch.compile(calling(), backend="opweld", options=options, fullgraph=True)(*tokens)
    assert "modeling_qwen3_next.py" in caplog.text
    assert "disabled by opweld.disable" in caplog.text


def test_float64_is_declined(tokens):
    check(calling(), *(x.double() for x in tokens), fused={}, declined="no torch.float64 kernel", functionalize=False)


def forgets_nothing(query, key, value, g, beta, use_qk_l2norm_in_kernel, initial_state=None):
    return TORCH_CODE(query, key, value, g * 0, beta, initial_state, False, use_qk_l2norm_in_kernel)


def returns_float32(query, key, value, g, beta, use_qk_l2norm_in_kernel):
    return TORCH_CODE(query, key, value, g, beta, None, False, use_qk_l2norm_in_kernel)[0].float(), None


def writes_its_state(query, key, value, g, beta, use_qk_l2norm_in_kernel, initial_state=None):
    out, state = TORCH_CODE(query, key, value, g, beta, initial_state, True, use_qk_l2norm_in_kernel)
    if initial_state is not None:
        initial_state.copy_(state)
    return out, None


@pytest.mark.parametrize("function", [forgets_nothing, returns_float32, writes_its_state])
def test_another_rule_of_the_same_name_is_declined(function, tokens):
    program = calling(module=module_with(function))
    check(program, *tokens, fused={}, declined="does not compute the gated delta rule", functionalize=False)


def test_no_cache_runs_the_rule_in_place_of_another(tokens):
    state = SimpleNamespace(attend=lambda *arguments: pytest.fail("it would compute something else"))
    with pytest.raises(ValueError, match="does not compute the gated delta rule"):
        calling(module=module_with(forgets_nothing), initial_state=state)(*tokens)


def novel(beta, g, v, k, q, use_qk_l2norm_in_kernel=True, boost=1.0, **others):
    return TORCH_CODE(q, k, v * boost * others.get("gain", 1.0), g, beta, None, False, use_qk_l2norm_in_kernel)


@pytest.mark.parametrize("settings", [{}, {"boost": 1.0}], ids=str)
def test_the_rule_is_found_under_any_name_in_any_order_and_with_its_own_defaults(settings, tokens):
    module = module_with(novel, "novel")
    check(lambda *x: module.novel(*x[::-1], **settings), *tokens, fused={"gated_delta": 1}, functionalize=False)


@pytest.mark.parametrize("name", ["boost", "gain"])
def test_an_argument_that_no_probe_has_tried_is_declined(name, tokens):
    module = module_with(novel, "novel")
    reason = f"is given {name}, which opweld does not know"
    check(lambda *x: module.novel(*x[::-1], **{name: 2.0}), *tokens, fused={}, declined=reason, functionalize=False)


@pytest.mark.parametrize(
    "function",
    [lambda q, k, v, g: None, lambda q, k, v, g, beta, scale: None, lambda q, k, v, g, beta, *others: None],
    ids=["fewer", "more", "unnamed"],
)
def test_a_function_with_other_operands_is_left_alone(function):
    assert getattr(module_with(function), RECURRENT) is function


def test_probes_wait_until_they_are_needed_and_leave_the_random_state(tokens, monkeypatch):
    def noisy(q, k, v, g, beta, initial_state):
        return torch.rand_like(v), None

    with monkeypatch.context() as patch:
        patch.setattr(probing, "computes", lambda *_: pytest.fail("neither an import nor an eager call needs it"))
        module = module_with(noisy, "noisy")
        module.noisy(*tokens, None)
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match="does not compute"):
        module.noisy(*tokens, SimpleNamespace())
    assert torch.equal(torch.get_rng_state(), before)


def test_packed_sequences_fare_as_in_eager(tokens):
    """Without flash-linear-attention, which a CPU cannot run, older releases join them and newer ones raise."""
    program, tokens = calling(cu_seqlens=torch.tensor([0, 1, 2])), [x.cpu() for x in tokens]
    try:
        program(*tokens)
    except ValueError:
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            torch.compile(program, backend=Recorder())(*tokens)
    else:
        check(program, *tokens, fused={"gated_delta": 1}, functionalize=False)


def test_flash_linear_attention_keeps_packed_sequences_apart(tokens, monkeypatch):
    package = ModuleType("fast_kernels")
    package.rule = lambda *tokens, **settings: pytest.fail("the op takes its place")
    monkeypatch.setitem(sys.modules, package.__name__, package)
    module = module_with(modeling.use_kernel_func_from_hub_with_fallback("rule", package.__name__)(TORCH_CODE))
    program, recorder = calling(module=module, cu_seqlens=torch.empty(3, dtype=torch.int64, device="meta")), Recorder()
    torch.compile(program, backend=recorder, fullgraph=True)(*(x.to("meta") for x in tokens))
    assert recorder.argument("recurrent_gated_delta_rule", "cu_seqlens") is not None
