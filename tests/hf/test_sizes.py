"""The cache follows the tokens that are made, and neither its size nor the batch's compiles anything."""

import copy

import pytest
import torch
import transformers

import opweld
from opweld.graph_passes.matching.effects import named_arguments
from opweld.graph_passes.repeats.traces import Trace
from opweld.hf import cache as caches
from tests.graph_passes.harness import ALWAYS, assert_close
from tests.hf.support import DETAILS, assert_generates_alike, notices, prompt, twins
from tests.marks import slow_among

pytestmark = [pytest.mark.newest, pytest.mark.once]


@pytest.fixture
def small_capacities(monkeypatch):
    monkeypatch.setattr(caches, "_LEAST_CAPACITY", 16)
    monkeypatch.setattr(caches, "_RESERVED_TOKENS", 4)


def unpadded(length, device, batch=1, new=3):
    inputs = prompt(length, device, batch, new)
    inputs["attention_mask"].fill_(1)
    return inputs


@pytest.mark.parametrize(
    "family", slow_among(["llama", "gpt_oss", "qwen3_5_text", "gpt2", "bloom"], {"gpt_oss", "gpt2", "bloom"})
)
def test_new_batches_and_a_growing_cache_are_recorded_and_not_compiled(
    family, small_capacities, recorder, replays, device, caplog
):
    ours, plain = twins(family, device)
    assert_generates_alike(ours, plain, **prompt(9, device, 2, new=30))
    assert len(replays) == 3
    for batch, length in ((3, 16), (5, 32), (2, 9)):
        assert_generates_alike(ours, plain, **prompt(length, device, batch, new=4))
    assert (len(recorder.graphs), len(replays)) == (2, 6)
    assert not notices(caplog)


def test_one_row_and_many_rows_have_graphs_of_their_own(small_capacities, recorder, replays, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    counts = []
    for batch, length in ((1, 9), (1, 40), (32, 5), (33, 5), (50, 20), (2, 5)):
        assert_generates_alike(ours, plain, **unpadded(length, device, batch))
        counts.append(len(recorder.graphs))
    assert counts == [2, 2, 4, 5, 5, 5]
    takes_in_norms = [any(node.kwargs.get("norm_weight") for node in each.graph.nodes) for each in recorder.graphs]
    assert takes_in_norms[1::2] == [True, True]


@pytest.mark.slow
def test_a_deep_model_with_varying_sizes_shares_its_layers(small_capacities, device, monkeypatch, caplog, gpu_kernels):
    copies, repeat = [], Trace.repeat
    monkeypatch.setattr(Trace, "repeat", lambda *arguments: copies.append(1) or repeat(*arguments))
    ours, plain = twins("llama", device, options=ALWAYS, num_hidden_layers=8)
    with caplog.at_level("INFO", "opweld"):
        for batch, length in ((2, 9), (3, 30)):
            assert_generates_alike(ours, plain, **prompt(length, device, batch, new=10))
    assert len(copies) >= 10
    assert caplog.text.count("pieces of a graph") == 2
    assert device != "cpu" or any("amin" in name for name in gpu_kernels)


def test_room_is_made_for_the_tokens_that_come(steps, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    settings = prompt(9, device) | {"min_new_tokens": None, "max_new_tokens": 10**9, "eos_token_id": None}
    stop = [lambda tokens, *_, **__: torch.full((2,), tokens.shape[1] >= 20, device=device)]
    assert_generates_alike(ours, plain, **settings, stopping_criteria=stop)
    assert ours._opweld_generation.spare[1].capacity == 2048
    ours.generate(**prompt(9, device, batch=3))
    assert ours._opweld_generation.spare[1].capacity == 256
    ours.generate(**prompt(9, device, batch=3), max_cache_len=3000)
    assert ours._opweld_generation.spare[1].capacity == 4096


def test_a_model_that_makes_its_own_masks_finds_room_for_them(small_capacities, steps, device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 128, "num_key_value_heads": 1, "head_dim": 16, "eos_token_id": None}
    vision = sizes | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=99
    )
    plain = transformers.Gemma3ForConditionalGeneration(config).eval().to(device)
    tokens = torch.randint(3, 99, (2, 20), device=device).index_fill(1, torch.arange(5, 9, device=device), 99)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "token_type_ids": (tokens == 99).long()}
    inputs |= {"pixel_values": torch.randn(2, 3, 16, 16, device=device), "max_new_tokens": 20, "suppress_tokens": [99]}
    assert_generates_alike(opweld.accelerate(copy.deepcopy(plain)), plain, **inputs)
    assert steps == [None] + [1] * 19  # The prompt reaches the decoder as embeddings.


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ALWAYS], ids=["default", "always"])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_dynamic_sizes_through_inductor(family, batch, options, small_capacities, device):
    """Dynamic RoPE breaks Llama's graph."""
    rope = {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    ours, plain = twins(family, device, options=options, **rope if family == "llama" else {})
    assert_generates_alike(ours, plain, **prompt(9, device, batch, new=12))


PROMPTS = {
    "padded": ("llama", "16-bit", 2),
    "one row": ("llama", "16-bit", 1),
    "windows and eager attention": ("gpt_oss", "16-bit", 1),
    "quantised windows": ("mixtral", "int8-group64", 2),
    "quantised hybrid": ("qwen3_5_text", "fp8", 2),
}


@pytest.mark.parametrize("case", slow_among(PROMPTS, {"one row", "quantised hybrid"}))
def test_a_prompt_makes_no_mask_for_each_query(case, recorder, device):
    (family, format, batch), recorder.functionalize = PROMPTS[case], False
    window = {"sliding_window": 8} if family == "mixtral" else {}
    ours, _ = twins(family, device, format, head_dim=64, **window)
    inputs = (prompt if batch > 1 else unpadded)(41, device, batch, new=1) | DETAILS
    with torch.compiler.set_stance("force_eager"):
        expected = ours.generate(**inputs).logits
    for chunk in (None, 18):
        assert_close(ours.generate(**inputs, prefill_chunk_size=chunk).logits, expected, precision=torch.float16)
    assert len(recorder.graphs) == 1
    calls = recorder.calls("flash_attention") + recorder.calls("cache_attention")
    masks = [named_arguments(call).get("mask") for call in calls]
    assert calls and all(mask is None if batch == 1 else mask.meta["example_value"].shape[2] == 1 for mask in masks)


def test_a_prefix_from_the_model_itself_is_accelerated(recorder, device, caplog):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    inputs, results = unpadded(19, device, batch=2) | DETAILS, []
    for model in (ours, plain):
        with torch.no_grad():
            prefix = model(inputs["input_ids"][:, :12]).past_key_values
        results.append(model.generate(**inputs, past_key_values=prefix).logits)
    assert_close(*results)
    assert len(recorder.graphs) == 2
    assert not notices(caplog)
