"""`generate()` with images gives transformers' logits, and other images compile nothing."""

import copy

import peft
import pytest
import torch

import opweld
from opweld.benchmarks.accuracy.tiny_vision_language import MODELS
from opweld.graph_passes.matching.effects import named_arguments
from tests.graph_passes.harness import ALWAYS, assert_close
from tests.hf.batching.support import NO_EOS, alone, batched, mixed_prompts
from tests.hf.support import DETAILS, assert_generates_alike, notices
from tests.hf.vision.support import prompts, tiny_vision_language_model, twins
from tests.marks import slow_among

pytestmark = pytest.mark.once

ONE, OTHERS = [[(2, 3)]], ([[(4, 6)]], [[(3, 3), (1, 5), (4, 2)]])
BATCH = [[(2, 3), (4, 6)], [(3, 1)]]


@pytest.fixture
def recorder(recorder):
    recorder.functionalize = False
    return recorder


def tower_of(model):
    return model.get_encoder("image")


@pytest.mark.newest
@pytest.mark.parametrize("family", slow_among(MODELS, {"gemma3", "qwen2_5_vl"}))
def test_new_sizes_and_numbers_of_images_compile_nothing(family, recorder, device, caplog):
    ours, plain = twins(family, device)
    for rows in (ONE, *OTHERS):
        assert_generates_alike(ours, plain, **prompts(plain, rows))
        assert len(recorder.graphs) == 3
    assert len(recorder.calls("varlen_attention")) == 1
    assert recorder.fused["unused_rows"] == 1 or family == "gemma4"  # Its last layer reads an input of its own.
    rotations = [named_arguments(call)["layout"] for call in recorder.graphs[0].graph.nodes if "rope" in call.name]
    assert rotations == {"gemma3": [], "gemma4": ["axial", "axial"]}.get(family, ["half"])
    writes = [len(recorder.calls(op)) for op in ("rope_cache_append", "rope_cache_attention")]
    assert writes == [2, 2] or family == "gemma4"
    assert not notices(caplog)
    assert not any("forward" in vars(module) for module in tower_of(ours).modules())


@pytest.mark.newest
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", MODELS)
def test_padded_batches_beams_and_a_second_turn(family, attention, steps, device, caplog):
    ours, plain = twins(family, device, attention=attention)
    assert_generates_alike(ours, plain, **prompts(plain, BATCH))
    assert_generates_alike(ours, plain, **prompts(plain, ONE), num_beams=2)
    turns = []
    for model, first in zip((ours, plain), assert_generates_alike(ours, plain, **prompts(plain, ONE)), strict=True):
        mask, cache = torch.ones_like(first.sequences), first.past_key_values
        turns.append(model.generate(first.sequences, attention_mask=mask, past_key_values=cache, max_new_tokens=2))
    assert torch.equal(*turns)
    assert steps[:9] == [None, 1, 1] * 3 and not notices(caplog)


@pytest.mark.parametrize("family", MODELS)
def test_the_engine_takes_text(family, steps, device, caplog):
    ours, plain = twins(family, device)
    ours.generation_config.suppress_tokens = plain.generation_config.suppress_tokens = None
    texts = [[min(token, 100) for token in text] for text in mixed_prompts()[:4]]
    assert batched(ours, texts, 3, **NO_EOS) == alone(plain, texts, 3, **NO_EOS)
    assert not notices(caplog)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the reason is another on a GPU")
def test_a_tower_whose_attention_is_declined_runs_as_it_is(recorder, device, caplog, monkeypatch):
    monkeypatch.delenv("OPWELD_POLICY", raising=False)
    ours, plain = twins("qwen2_5_vl", device, options={})
    for rows in (ONE, *OTHERS):
        assert_generates_alike(ours, plain, **prompts(plain, rows, new=1))
    (notice,) = notices(caplog)
    assert len(recorder.graphs) == 1 and "not on an NVIDIA GPU" in notice


def test_adapters_hooks_and_settings_take_effect_between_calls(steps, device, caplog):
    ours, plain = twins("gemma3", device)
    inputs = prompts(plain, BATCH, new=1)
    assert_generates_alike(ours, plain, **inputs)
    for model in (ours, plain):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "fc1"], init_lora_weights=False), model)
        tower_of(model).encoder.layers[0].self_attn.scale *= 3
    assert_generates_alike(ours, plain, **inputs)
    assert not notices(caplog)
    for model in (ours, plain):
        tower_of(model).encoder.layers[1].mlp.register_forward_hook(lambda *call: call[2] * 2)
    assert_generates_alike(ours, plain, **inputs)
    assert any("has a hook" in notice for notice in notices(caplog))


def test_disable_compile_holds_for_the_tower(recorder, device):
    ours, plain = twins("qwen3_vl", device)
    assert_generates_alike(ours, plain, **prompts(plain, ONE), disable_compile=True)
    assert not recorder.graphs


def test_a_prompt_that_does_not_fit_its_images_raises_as_before_and_leaves_no_trace(steps, device):
    ours, plain = twins("qwen3_vl", device)
    inputs = prompts(plain, ONE)
    spoilt = inputs["input_ids"].index_fill(1, torch.tensor([4], device=device), 5)
    with pytest.raises(ValueError, match="do not match"):
        ours.generate(**inputs | {"input_ids": spoilt})
    assert not any("forward" in vars(module) for module in tower_of(ours).modules())
    assert_generates_alike(copy.deepcopy(ours), plain, **inputs)


def mixes_neighbours(layer, hidden):
    return hidden + hidden.roll(1, 1)


def knows_its_place(layer, hidden):
    return hidden + torch.arange(hidden.shape[1], device=hidden.device)[:, None] * 1e-4


@pytest.mark.parametrize("change", [mixes_neighbours, knows_its_place])
def test_a_layer_that_packing_would_change_is_not_packed(change, steps, device, caplog):
    ours, plain = twins("gemma3", device)
    odd = type("Odd", (torch.nn.Module,), {"forward": change})
    for model in (ours, plain):
        tower_of(model).encoder.layers[0].mlp = odd()
    assert_generates_alike(ours, plain, **prompts(plain, BATCH, new=1))
    (notice,) = notices(caplog)
    assert "not as one varlen call: it does not treat each patch alike" in notice


def test_padding_amid_an_image_is_left_to_the_mask(steps, device, caplog):
    ours, plain = twins("gemma4", device)
    inputs = prompts(plain, ONE, new=1)
    inputs["image_position_ids"] = inputs["image_position_ids"].roll(3, 1)
    assert_generates_alike(ours, plain, **inputs)
    (notice,) = notices(caplog)
    assert "its mask hides more than the padding" in notice


_GEMMA, _QWEN = MODELS["gemma3"], MODELS["qwen3_vl"]
_TOWER = {name: size for name, size in _GEMMA["vision_config"].items() if name != "vision_use_head"}
_TEXT = {name: size for name, size in _QWEN["text_config"].items() if name != "rope_parameters"}
_IMAGE = _GEMMA["image_token_index"]
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
# Each with the tokens of an image.
RELATIVES = {
    "llava": (16, {"vision_config": _TOWER | {"model_type": "clip_vision_model"}, "text_config": _TEXT}),
    "mistral3": (4, {"vision_config": _TOWER | {"head_dim": 16}, "text_config": _TEXT}),
}


@pytest.mark.parametrize("family", slow_among(RELATIVES, {"mistral3"}))
def test_other_families_need_no_code_of_their_own(family, recorder, device):
    tokens, settings = RELATIVES[family]
    ours, plain = twins(family, device, settings=settings | {"image_token_index": _IMAGE})
    counts = []
    for images in (1, 2, 3):
        ids = torch.tensor([[_IMAGE] * tokens * images + [5, 6, 7]], device=device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 2, "min_new_tokens": 2}
        inputs["pixel_values"] = torch.randn(images, 3, 16, 16, device=device)
        if family == "mistral3":
            inputs["image_sizes"] = torch.full((images, 2), 16, device=device)
        assert_generates_alike(ours, plain, **inputs)
        counts.append(len(recorder.graphs))
    assert counts[1] == counts[2]  # The first call may give the tower the hooks that collect its hidden states.
    assert recorder.calls("varlen_attention") or family == "mistral3"  # Its tower makes a mask of its own.


@pytest.mark.slow
def test_a_hybrid_decoder(recorder, device, caplog):
    tower = {name: size for name, size in _QWEN["vision_config"].items() if name != "deepstack_visual_indexes"}
    rope = {"rope_parameters": _QWEN["text_config"]["rope_parameters"] | {"partial_rotary_factor": 0.25}}
    ours, plain = twins(
        "qwen3_5", device, settings=_QWEN | {"vision_config": tower, "text_config": _TEXT | _DELTA_NET | rope}
    )
    for rows in (ONE, *OTHERS):
        assert_generates_alike(ours, plain, **prompts(plain, rows))
    assert len(recorder.graphs) == 3 and recorder.fused["gated_delta"] and not notices(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_16_bits_through_inductor(family, device, gpu_kernels, caplog):
    plain = tiny_vision_language_model(family, device).to(torch.float16)
    ours = opweld.accelerate(copy.deepcopy(plain), options=ALWAYS if device == "cpu" else None)
    for stance, rows in (("default", ONE), *(("fail_on_recompile", rows) for rows in OTHERS)):
        inputs = prompts(plain, rows, new=1) | DETAILS
        with torch.compiler.set_stance(stance):
            assert_close(ours.generate(**inputs).logits, plain.generate(**inputs).logits, precision=torch.bfloat16)
    assert not notices(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_batches_with_other_images_replay_one_decode_step(family, recorder, replays, device, caplog):
    shared = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    shared["layer_types"] = ["sliding_attention", "full_attention"] * 2
    text = MODELS[family]["text_config"] | (shared if family == "gemma4" else {})
    ours, plain = twins(family, device, settings=MODELS[family] | {"text_config": text})
    for rows in (BATCH, [[(2, 2)], [(1, 3)]], [[(4, 4), (2, 5), (1, 2)], []]):
        assert_generates_alike(ours, plain, **prompts(plain, rows, new=5))
    assert (len(recorder.graphs), len(replays)) == (3, 1) and not notices(caplog)
