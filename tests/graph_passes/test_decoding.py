"""Decode steps of unmodified transformers models."""

import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code

from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, cacheable, launches, replaying
from tests.models import padded_batch, tiny_model

DENSE = {"attention": 2, "cache": 2, "linear": 9}
SPARSE = {"attention": 2, "cache": 2, "linear": 7, "router": 2, "moe": 2}
# Past its window of 8, a sliding layer shifts its cache instead of writing to a position.
SHIFTING = {"cache": 1, "rope": 1}
# Only the first window's length is read, for the mask. The second's is just counted up.
TWO_WINDOWS = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
STEPS = {
    "llama": DENSE,
    "qwen3": DENSE,
    "gemma2": DENSE | SHIFTING | {"norm": 4},
    "gpt_oss": SPARSE | SHIFTING,
    "qwen3_moe": SPARSE,
    "gpt_neox": {"attention": 2, "cache": 2, "linear": 9, "norm": 5},
}


def small_model(family, device, **overrides):
    return tiny_model(family, experts="batched_mm" if "moe" in STEPS[family] else None, device=device, **overrides)


@torch.no_grad()
def decode(model, step, *, prompt, steps, static=True, capacity=32, batch=2):
    """The logits of each step, and the cache that they leave."""
    tokens = padded_batch(batch, prompt + steps, model.device)["input_ids"]
    config = model.config
    cache = transformers.StaticCache(config, capacity) if static else transformers.DynamicCache(config=config)
    model(tokens[:, :prompt], past_key_values=cache)
    later = (token.clone() for token in tokens[:, prompt:].split(1, dim=1))
    logits = [step(token, past_key_values=cache).logits.clone() for token in later]
    lengths = torch.tensor([int(layer.get_seq_length()) for layer in cache.layers])
    return [*logits, lengths, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


def assert_decodes_alike(model, step, **settings):
    assert_close(decode(model, step, **settings), decode(model, model, **settings))


@pytest.mark.parametrize("family", STEPS)
def test_static_cache(family, device):
    model, recorder = small_model(family, device), Recorder()
    assert_decodes_alike(model, torch.compile(model, backend=recorder, fullgraph=True), prompt=9, steps=2)
    assert recorder.fused == {kind: count * len(recorder.graphs) for kind, count in STEPS[family].items()}
    assert len(recorder.calls("rope_cache_attention")) == recorder.fused["cache"]
    assert len(recorder.calls("cache_attention")) == recorder.fused["attention"] - recorder.fused["cache"]


def test_dynamic_cache(device):
    model, recorder = small_model("llama", device), Recorder()
    assert_decodes_alike(model, torch.compile(model, backend=recorder, fullgraph=True), prompt=5, steps=1, static=False)
    assert recorder.fused == {"attention": 2, "rope": 2, "linear": 9}


def test_the_layers_are_one_chain_of_ops_that_write_the_cache_in_place(device):
    model = small_model("qwen3", device)
    compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
    with cacheable():
        actual, (code,) = run_and_get_code(decode, model, compiled, prompt=5, steps=2)
    assert_close(actual, decode(model, model, prompt=5, steps=2))

    names = launches(code)
    layer = ["fused_qkv", "rope_cache_attention", "fused_linear", "fused_gate_up", "fused_linear"]
    assert [name for name in names if name] == [*layer, *layer, "fused_linear"]
    assert all(names[names.index("rope_cache_attention") : -1 - names[::-1].index("fused_linear")])
    allocations = "".join(line for line in code[code.rindex("def call(") :].splitlines() if "empty_strided" in line)
    assert "((2, 2, 32, 16)" not in allocations
    assert allocations.count("((1, 1, 16)") == 2  # the cosines and the sines, for all layers


def test_a_sliding_window_passes_its_length_as_a_tensor(device, monkeypatch):
    """Where there is no GPU, this is what can be seen of one CUDA graph serving every length."""
    monkeypatch.setenv("OPWELD_POLICY", "always")
    inputs = []

    def inductor(module, example_inputs, **_):
        inputs.append(example_inputs)
        return torch._dynamo.lookup_backend("aot_eager")(module, example_inputs)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    model = small_model("gpt_oss", device, **TWO_WINDOWS)
    assert_decodes_alike(model, replaying(model), prompt=4, steps=8)
    assert len(inputs) == 3  # the first length, any within the window, and any past it
    assert all(isinstance(example, torch.Tensor) for examples in inputs for example in examples)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "layers"), [("qwen3_moe", {}), ("gpt_oss", TWO_WINDOWS)])
def test_one_cuda_graph_is_replayed(family, layers, monkeypatch, recordings):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    model = small_model(family, "cuda", **layers)
    assert_decodes_alike(model, replaying(model), prompt=13, steps=12)
    assert len(recordings) == 1
