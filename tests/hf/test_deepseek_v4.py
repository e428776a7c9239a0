"""DeepSeek-V4 on the sparse ops, against transformers' own modules."""

import copy

import peft
import pytest
import torch
from transformers import DynamicCache
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

import opweld
from opweld.benchmarks import prefill_memory
from opweld.graph_passes import policy
from opweld.graph_passes.cudagraphs.stepping import step_of
from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, cases, ops_run
from tests.hf.support import assert_generates_alike, gradients_of, prompt, twins
from tests.models import padded_batch, tiny_model

KIND = "sparse_attention"
OPS = ("compressor", "lightning_indexer", "sparse_attn_sharedkv")
ALL_TYPES = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
}
SELECTING = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}

pytestmark = pytest.mark.usefixtures("_inference")


@pytest.fixture
def _inference():
    with torch.no_grad():
        yield


def calls_of(recorder):
    return [len(recorder.calls(op)) for op in OPS]


def assert_same_logits(compiled, model, **inputs):
    assert_close([compiled(**inputs, use_cache=False).logits], [model(**inputs, use_cache=False).logits])


def test_one_graph_serves_any_length_and_padding(device):
    model, recorder = tiny_model("deepseek_v4", device=device, **ALL_TYPES), Recorder(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    for length in (37, 3, 8, 64):
        input_ids, right = padded_batch(2, length, device).values()
        for mask in (right, right.flip(1), right.roll(length // 2, 1)):
            for tensor in (input_ids, mask):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
            assert_same_logits(compiled, model, input_ids=input_ids, attention_mask=mask)
    assert len(recorder.graphs) == 1
    assert recorder.fused[KIND] == 3
    assert calls_of(recorder) == [3, 1, 3]
    assert [len(recorder.calls(f"hyper_{name}")) for name in ("connection", "mix", "head")] == [6, 6, 1]
    assert not recorder.reasons
    sizes = [node.meta.get("example_value") for node in recorder.graphs[0].graph.nodes]
    for tensor in filter(torch.is_tensor, sizes):
        assert sum(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in tensor.shape) <= 1


def test_given_positions_and_packed_sequences(device):
    model, recorder = tiny_model("deepseek_v4", device=device), Recorder(functionalize=False)
    compiled, steps = torch.compile(model, backend=recorder, fullgraph=True), torch.arange(37, device=device)
    input_ids = padded_batch(2, 37, device)["input_ids"]
    for positions in ((steps, steps + 11), (steps % 21, steps % 5), (steps * 2, steps.flip(0))):
        assert_same_logits(compiled, model, input_ids=input_ids, position_ids=torch.stack(positions))
    assert calls_of(recorder) == [3, 1, 2]


def test_generates_the_same_tokens_and_logits(recorder, device):
    ours, plain = twins("deepseek_v4", device, **ALL_TYPES)
    for length, settings in ((19, {}), (3, {}), (19, {"prefill_chunk_size": 7})):
        assert_generates_alike(ours, plain, **prompt(length, device, new=10), **settings)
    assert len(recorder.graphs) == 2
    assert calls_of(recorder) == [6, 2, 6]
    assert step_of(recorder.graphs[1].graph)


@pytest.mark.newest
def test_a_plain_call_is_fused_and_returns_a_cache_to_go_on_with(device):
    model, recorder = tiny_model("deepseek_v4", device=device), Recorder(functionalize=False)
    compiled, tokens = torch.compile(model, backend=recorder, fullgraph=True), padded_batch(2, 30, device)["input_ids"]
    expected = model(tokens, use_cache=False).logits
    with torch.inference_mode():
        first = compiled(tokens[:, :19])
    cache = first.past_key_values
    second, third = compiled(tokens[:, 19:29], past_key_values=cache), model(tokens[:, 29:], past_key_values=cache)
    assert_close([torch.cat([output.logits for output in (first, second, third)], 1)], [expected])
    assert cache.get_seq_length() == 30
    assert calls_of(recorder) == [6, 2, 4] and not recorder.reasons


@pytest.mark.newest
@torch.enable_grad()
def test_trains_on_the_sparse_attention(device):
    model, recorder = tiny_model("deepseek_v4", device=device, hc_sinkhorn_iters=1).train(), Recorder()
    compiled, inputs = torch.compile(model, backend=recorder, fullgraph=True), padded_batch(2, 19, device)
    assert_close(gradients_of(compiled, model, **inputs), gradients_of(model, model, **inputs))
    assert calls_of(recorder) == [1, 1, 2]  # The indexer's compressor needs no gradient.


@pytest.mark.slow
@torch.enable_grad()
def test_accelerate_trains_checkpointed_adapters_at_any_length(recorder, device):
    layers = ["q_b_proj", "kv_proj", "compressor.gate_proj"]
    config = peft.LoraConfig(target_modules=layers, init_lora_weights=False, task_type="CAUSAL_LM")
    base = tiny_model("deepseek_v4", device=device, **SELECTING, hc_sinkhorn_iters=1)
    base.gradient_checkpointing_enable()
    plain = peft.get_peft_model(base, config).train()
    ours = opweld.accelerate(copy.deepcopy(plain), options=ALWAYS)
    for length in (19, 32):
        inputs = padded_batch(2, length, device)
        assert_close(gradients_of(ours, ours, **inputs), gradients_of(plain, plain, **inputs))
    assert calls_of(recorder) == [0, 1, 1]


@pytest.mark.slow
def test_through_inductor(device):
    model = tiny_model("deepseek_v4", device=device, **SELECTING)
    compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
    inputs = padded_batch(2, 37, device)
    assert_same_logits(compiled, model, **inputs)
    assert {"compressor_forward", *OPS[1:], "hyper_connection"} <= ops_run(compiled, **inputs, use_cache=False)


@pytest.mark.gpu
def test_generate_replays_one_cuda_graph(recordings):
    ours, plain = twins("deepseek_v4", "cuda", **ALL_TYPES)
    assert_generates_alike(ours, plain, **prompt(19, "cuda", new=12))
    assert len(recordings) == 1


def with_dropout(model, call):
    attention = model.model.layers[0].self_attn
    attention.train().attention_dropout = 0.5


def with_dense_masks(model, call):
    """Newer releases take a dense mask only beside the running counts of compressed tokens."""
    counts = torch.arange(20).expand(2, -1)
    call["attention_mask"] = {"sliding_attention": torch.zeros(2, 1, 19, 19), "compression": counts}


def with_a_hook(model, call):
    model.model.layers[0].self_attn.compressor.kv_proj.register_forward_hook(lambda module, args, output: -output)


OBSTACLES = {
    "dropout": (with_dropout, "dropout"),
    "a hook": (with_a_hook, "hooked"),
    "a dense mask": (with_dense_masks, "dense mask"),
    "a graph break": (lambda model, call: call.update(output_attentions=True), "apart from its model"),
    "a cache": (
        lambda model, call: call.update(past_key_values=DynamicCache(config=model.config)),
        "transformers' own cache",
    ),
}


@pytest.mark.parametrize(("arrange", "reason"), **cases(OBSTACLES))
def test_declines_with_a_reason(arrange, reason, monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    model = tiny_model("deepseek_v4", **SELECTING, hc_sinkhorn_iters=1)
    call = padded_batch(2, 19) | {"use_cache": False}
    arrange(model, call)
    report = opweld.explain(model, **call)
    assert report.fused[KIND] == 1  # The indexer alone, which a rewrite finds in transformers' own code.
    (declined,) = (site for site in report.declined if site.kind == KIND)
    assert reason in declined.reason


def test_other_code_in_transformers_is_left_to_run(device, monkeypatch):
    original = modeling.eager_attention_forward

    def doubled(*args, **kwargs):
        out, weights = original(*args, **kwargs)
        return 2 * out, weights

    monkeypatch.setattr(modeling, "eager_attention_forward", doubled)
    model, recorder = tiny_model("deepseek_v4", device=device, **SELECTING), Recorder(functionalize=False)
    assert_same_logits(torch.compile(model, backend=recorder), model, **padded_batch(2, 19, device))
    assert calls_of(recorder) == [0, 0, 0]
    assert any("does not compute what the ops do" in reason for reason in recorder.reasons)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"cache": "fp8"}, "compresses its keys itself"), ({"options": {"opweld.disable": [KIND]}}, policy.DISABLED)],
)
def test_accelerate_refuses(settings, message):
    with pytest.raises(ValueError, match=message):
        opweld.accelerate(tiny_model("deepseek_v4", **SELECTING), **settings)


def test_the_memory_benchmark(device):
    with torch.compiler.set_stance("force_eager"):
        costs = prefill_memory.measure(tiny_model("deepseek_v4", device=device, **SELECTING), (16, 8))
    assert [cost.prompt for cost in costs] == [8, 16]
    assert len(prefill_memory.format_costs(costs).splitlines()) == 4
