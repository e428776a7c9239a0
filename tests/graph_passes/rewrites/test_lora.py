"""Layers with adapters, as PEFT and as people spell them, and gated MLPs in training."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opweld
from tests.graph_passes.harness import ALWAYS, Recorder, assert_same_behaviour, cacheable, cases, check
from tests.graph_passes.rewrites.test_eight_bit import InFP8, error_of, ops_in
from tests.models import VOCABULARY, tiny_model

pytestmark = pytest.mark.once

SPELLINGS = {
    "linear": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 2.0,
    "matmul": lambda x, w, a, b: 0.5 * (x @ a.T @ b.T) + F.linear(x, w),
    "a scale within": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a) / 4, b),
    "in place": lambda x, w, a, b: F.linear(x, w).add_(F.linear(F.linear(F.dropout(x, 0.5, False), a), b)),
    "any base": lambda x, w, a, b: (x @ w.T).tanh() + F.linear(F.linear(x, a), b),
    "another input": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x.flip(0), a), b),
    "the base is used twice": lambda x, w, a, b: ((y := F.linear(x, w)) + F.linear(F.linear(x, a), b), y),
}
MISSES = {
    "a bias": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b, w[:, 0]),
    "a function within": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a).tanh(), b),
    "a broadcast": lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x[:1], a), b),
    "subtracted": lambda x, w, a, b: F.linear(F.linear(x, a), b) - F.linear(x, w),
}


@pytest.fixture
def operands(randn):
    return randn(2, 21, 48), randn(32, 48), randn(4, 48), randn(32, 4)


@pytest.mark.parametrize("program", **cases(SPELLINGS))
def test_spellings(program, operands):
    check(program, *operands, fused={"lora": 1})


@pytest.mark.parametrize("program", **cases(MISSES))
def test_near_misses(program, operands):
    check(program, operands[0].detach(), *operands[1:], fused={})


def test_an_update_that_is_used_elsewhere_stays(operands):
    def program(x, w, a, b):
        return F.linear(x, w) + (update := F.linear(F.linear(x, a), b)), update

    check(program, *operands, fused={}, declined="is also used elsewhere")


def test_a_sum_that_stays_in_float32_is_not_rounded(randn):
    def program(x, w, a, b):
        return F.linear(x, w) + F.linear(F.linear(x.float(), a), b)

    check(
        program,
        randn(9, 48, dtype=torch.bfloat16),
        randn(32, 48, dtype=torch.bfloat16),
        randn(4, 48),
        randn(32, 4),
        fused={},
    )


def adapted(device, family="llama", dtype=torch.bfloat16, weights=None, layers=1, **settings):
    model = tiny_model(
        family, device=device, dtype=dtype, num_hidden_layers=layers, hidden_size=160, intermediate_size=144
    )
    model = opweld.quantize(model, *weights) if weights else model
    settings = {"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | settings
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).train()


class Logits(nn.Module):
    def __init__(self, model, autocast=False):
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast):
            return self.model(tokens, use_cache=False).logits


def tokens_for(device, length=40):
    return torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(0)).to(device)


def compared(model, device, length=40, recorder=None, **settings):
    recorder, program = recorder or Recorder(), Logits(model, **settings)
    compiled = torch.compile(program, backend=recorder, fullgraph=True)
    assert_same_behaviour(compiled, program, (tokens_for(device, length),), precision=torch.bfloat16)
    return recorder


SETTINGS = {
    "float32 adapters": {},
    "rsLoRA with ranks by layer": {"use_rslora": True, "rank_pattern": {"k_proj": 4, "up_proj": 40}},
    "over int4": {"weights": ("int4",)},
    "in float32": {"dtype": torch.float32},
}


@pytest.mark.newest
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("settings", **cases(SETTINGS))
def test_a_layer_of_peft_is_three_calls(settings, autocast, device):
    ops = ops_in(recorder := compared(adapted(device, **settings), device, autocast=autocast))
    stays_on_cublas = device == "cuda" and "dtype" in settings and not autocast
    if "weights" not in settings:
        with_adapters = [call for call in recorder.calls("lora_linear") if "a" in call.kwargs]
        assert (len(with_adapters), ops["gated_mlp"]) == ((4, 0) if stays_on_cublas else (2, 1))
    assert ops["lora_linear"] >= 2 and not ops["quantized_linear"]


@pytest.mark.parametrize(
    ("targets", "calls"), [(["q_proj", "v_proj"], (1, 1)), (["v_proj"], (1, 1)), (["down_proj", "lm_head"], (2, 1))]
)
def test_any_subset_of_layers(targets, calls, device):
    model = adapted(device, target_modules=targets)
    model.get_input_embeddings().requires_grad_()
    recorder = compared(model, device)
    assert (ops_in(recorder)["lora_linear"], ops_in(recorder)["gated_mlp"]) == calls
    assert [len(node.kwargs["outputs"]) for node in recorder.calls("lora_linear")] == [3, 1][: calls[0]]


def test_after_a_layer_that_holds_gate_and_up_the_activation_is_not_kept(randn):
    def program(x, both, w, a, b):
        gate, up = F.linear(x, both).chunk(2, -1)
        return SPELLINGS["linear"](up * F.silu(gate), w, a, b)

    shapes = (21, 16), (96, 16), (32, 48), (4, 48), (32, 4)
    operands = [randn(*shape).detach().bfloat16().requires_grad_() for shape in shapes]
    recorder = check(program, *operands, fused={"lora": 1})
    assert recorder.argument("lora_linear", "up").shape == (21, 48)


def test_adapters_are_switched_combined_and_disabled(device):
    model = adapted(device)
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    recorder, program = Recorder(), Logits(model)
    compiled, tokens = torch.compile(program, backend=recorder, fullgraph=True), tokens_for(device)
    for active, sites in ((["default"], 3), (["other"], 2), (["default", "other"], 5), (["default"], 0)):
        model.base_model.set_adapter(active)
        before = recorder.fused["lora"]
        assert_same_behaviour(compiled, program, (tokens,), precision=torch.bfloat16)
        assert recorder.fused["lora"] - before >= sites
    with model.disable_adapter(), torch.no_grad():
        assert_same_behaviour(compiled, program, (tokens,), precision=torch.bfloat16)


@pytest.mark.parametrize("weights", [None, ("int4",)])
def test_a_decode_step_keeps_the_bases_own_kernels(weights, device):
    with torch.no_grad():
        ops = ops_in(compared(adapted(device, weights=weights).eval(), device, length=1))
    assert ops["lora_linear"] == 4 and ops["quantized_qkv" if weights else "fused_qkv"] == 2


def test_over_a_base_that_rounds_its_input(device):
    model = adapted(device, weights=("fp8",))
    opweld.dequantize(model), opweld.quantize(model, "fp8", activations="fp8")
    recorder, program, tokens = Recorder(), Logits(model), tokens_for(device)
    assert error_of(torch.compile(program, backend=recorder, fullgraph=True)(tokens), program(tokens)) < 0.1
    assert recorder.fused["lora"] == 6


def test_with_the_base_in_fp8(device):
    recorder, program, tokens = InFP8(), Logits(adapted(device)), tokens_for(device)
    found, expected = torch.compile(program, backend=recorder, fullgraph=True)(tokens), program(tokens)
    assert 0.01 < error_of(found, expected) < 0.15
    assert [node.kwargs["fp8"] for name in ("lora_linear", "gated_mlp") for node in recorder.calls(name)] == [True] * 3


@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_drops_its_share_and_the_same_inputs_in_backward(checkpoints, randn):
    """With these factors, a result is the sum of the inputs that were kept, and so is the gradient of a."""

    def layer(x, w, a, b):
        return F.linear(x, w) + F.linear(F.linear(F.dropout(x, 0.25), a), b)

    def program(*operands):
        return (
            torch.utils.checkpoint.checkpoint(layer, *operands, use_reentrant=False)
            if checkpoints
            else layer(*operands)
        )

    x = torch.ones_like(randn(64, 512)).requires_grad_()
    a, b, recorder = torch.ones_like(x[:1]).requires_grad_(), torch.ones_like(x[:2, :1]), Recorder()
    compiled = torch.compile(program, backend=recorder, fullgraph=True)
    sums = compiled(x, 0 * x[:2].detach(), a, b)[:, 0]
    grad_x, grad_a = torch.autograd.grad(sums.sum(), (x, a))
    assert recorder.fused == {"lora": 1} and abs((grad_x == 0).float().mean() - 0.25) < 0.01
    torch.testing.assert_close((grad_x.sum(1), grad_x.sum(0)), (sums, grad_a[0]))
    assert not sums.equal(compiled(x, 0 * x[:2].detach(), a, b)[:, 0])


def saved_bytes(function, *operands):
    storages = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: storages.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) and x, lambda x: x
    ):
        function(*operands)
    return sum(storages.values())


def mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def test_an_mlp_in_training_keeps_its_projections_and_not_their_activation(randn):
    operands = randn(50, 16), randn(64, 16), randn(64, 16), randn(16, 64)
    recorder = check(mlp, *operands, fused={"mlp": 1})
    assert saved_bytes(recorder.graphs[0], *operands) == sum(each.nbytes for each in operands) + 2 * 50 * 64 * 4


def adapted_after_norms(x, gain, w, a, b):
    for _ in range(2):
        normed = F.rms_norm(x, gain.shape, gain)
        x = x + (F.linear(normed, w) + F.linear(F.linear(normed, a), b))
    return x


@pytest.mark.newest
def test_backward_runs_a_norm_again_for_the_adapters_on_it(randn):
    operands = randn(300, 64), randn(64, grad=False), randn(64, 64, grad=False) / 8, randn(4, 64) / 8, randn(64, 4)
    operands = [each.detach().requires_grad_(each.requires_grad) for each in operands]
    compiled = torch.compile(adapted_after_norms, backend="opweld", options=ALWAYS)
    assert_same_behaviour(compiled, adapted_after_norms, operands)
    assert 2 * operands[0].nbytes < saved_bytes(compiled, *operands) < 3 * operands[0].nbytes  # each norm's input


def test_a_normed_input_that_is_written_to_is_kept(randn):
    def program(x, gain, w, a, b):
        normed = F.rms_norm(x, gain.shape, gain)
        normed[:, 0] = 3
        return F.linear(normed, w) + F.linear(F.linear(normed, a), b)

    operands = randn(30, 64), randn(64, grad=False), randn(64, 64, grad=False), randn(4, 64), randn(64, 4)
    check(program, *operands, fused={"norm": 1, "lora": 1})


@pytest.mark.newest
def test_a_checkpointed_step_goes_through_inductor_and_skips_the_last_product(device):
    model, tokens = adapted(device, layers=2), tokens_for(device)
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    compiled = torch.compile(model, backend="opweld", options=ALWAYS)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        _, codes = torch._inductor.utils.run_and_get_code(
            lambda: compiled(tokens, labels=tokens, use_cache=False).loss.backward()
        )
    wide = copy.deepcopy(plain).float()
    for each in (plain, wide):
        each(tokens, labels=tokens).loss.backward()
    found, eagers, exact = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in (model, plain, wide)
    )
    assert error_of(found, exact) < 1.25 * error_of(eagers, exact)
    calls = [line for line in "".join(codes).splitlines() if ".direct(" in line and "adapted_linear" in line]
    # The final norm needs the last layer's result.
    assert sum("backward" not in line.partition(".direct")[0] for line in calls) == 2 * 4 + 4 + 3


def test_the_graph_is_cached(operands):
    with cacheable():
        torch.compile(SPELLINGS["linear"], backend="opweld", options=ALWAYS)(*operands).sum().backward()


def test_layers_on_one_input_train_as_one_product(randn):
    def program(x, q, k, v, bias):
        return F.linear(x, q, bias), F.linear(x, k).sin(), F.linear(x, v)

    operands = randn(2, 40, 48), randn(32, 48), randn(16, 48), randn(16, 48, grad=False), randn(32)
    assert ops_in(check(program, *operands, fused={"linear": 1}))["lora_linear"] == 1
    check(program, operands[0].detach(), *operands[1:], fused={})


def test_a_sibling_that_the_loss_does_not_reach_gets_no_gradient(randn):
    def program(x, q, k):
        return F.linear(x, q) * (F.linear(x, k) > 0)

    x, q, k = randn(40, 48), randn(32, 48), randn(32, 48)
    recorder = Recorder()
    for function in (
        torch.compile(program, backend=recorder),
        torch.compile(program, backend="opweld", options=ALWAYS),
    ):
        found = torch.autograd.grad(function(x, q, k).sum(), (q, k), allow_unused=True)
        assert found[0].any() and found[1] is None
    assert recorder.fused == {"linear": 1}
