"""The norms and rotations of diffusers' transformers, and Qwen3's QK-norm."""

import diffusers
import pytest
import torch
import transformers

import opweld
from opweld.graph_passes.options import Options
from tests.graph_passes.harness import ALWAYS, Recorder, assert_same_behaviour, ops_run

pytestmark = [pytest.mark.newest, pytest.mark.once]

HEADS = {"num_attention_heads": 3, "attention_head_dim": 16}
MODULATED = ("modulated_norm", "add_modulated_norm")


def flux(randn, batch, tokens):
    model = diffusers.FluxTransformer2DModel(
        **HEADS, in_channels=4, num_layers=1, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    text = {"encoder_hidden_states": randn(batch, 5, 8), "pooled_projections": randn(batch, 8), "txt_ids": randn(5, 3)}
    return model, text | {
        "hidden_states": randn(batch, tokens, 4),
        "img_ids": randn(tokens, 3),
        "timestep": randn(batch),
    }


def wan(randn, batch, tokens):
    model = diffusers.WanTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=32, num_layers=1, rope_max_seq_len=32
    )
    video = {"hidden_states": randn(batch, 4, 3, 4, tokens), "timestep": randn(batch)}
    return model, video | {"encoder_hidden_states": randn(batch, 5, 8)}


def sd3(randn, batch, tokens):
    model = diffusers.SD3Transformer2DModel(
        **HEADS, sample_size=16, in_channels=4, out_channels=4, num_layers=2, joint_attention_dim=8,
        caption_projection_dim=48, pooled_projection_dim=8, pos_embed_max_size=16,
    )  # fmt: skip
    text = {"encoder_hidden_states": randn(batch, 5, 8), "pooled_projections": randn(batch, 8)}
    return model, text | {"hidden_states": randn(batch, 4, 4, tokens), "timestep": randn(batch)}


def dit(randn, batch, tokens):
    model = diffusers.DiTTransformer2DModel(**HEADS, num_layers=1, sample_size=tokens, num_embeds_ada_norm=4)
    labels = {"timestep": randn(batch), "class_labels": (randn(batch) > 0).long()}
    return model, labels | {"hidden_states": randn(batch, 4, tokens, tokens)}


def pixart(randn, batch, tokens):
    model = diffusers.PixArtTransformer2DModel(**HEADS, num_layers=1, sample_size=tokens, cross_attention_dim=48)
    text = {"encoder_hidden_states": randn(batch, 5, 48), "timestep": randn(batch)}
    return model, text | {"hidden_states": randn(batch, 4, tokens, tokens)}


def qwen_image(randn, batch, tokens):
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, in_channels=4, out_channels=1, num_layers=1, joint_attention_dim=8, axes_dims_rope=(4, 6, 6)
    )
    image = {"hidden_states": randn(batch, tokens, 4), "img_shapes": [[(1, 2, tokens // 2)]] * batch}
    return model, image | {"encoder_hidden_states": randn(batch, 5, 8), "timestep": randn(batch)}


def qwen3(randn, batch, tokens):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, head_dim=16, num_hidden_layers=1, vocab_size=8, use_cache=False)
    return transformers.Qwen3Model(config), {"inputs_embeds": randn(batch, tokens, 32)}


class NormsAndRotations(Recorder):
    """Other kinds would take some of these sites into their own."""

    def rewrite_options(self, *_):
        return Options.parse(options=ALWAYS | {"opweld.disable": ["attention", "linear", "glu", "embedding"]})


def build(make, device, dtype, batch=2, tokens=6):
    torch.manual_seed(0)
    model, inputs = make(lambda *shape: torch.randn(shape).to(device, dtype), batch, tokens)
    with torch.no_grad():  # Gains of 1 would hide one that is applied to the wrong stream.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    return torch.nn.Module.to(model, device, dtype).eval(), inputs


# The number of modulated norms, and of calls of qk_norm_rope.
SITES = {flux: (6, 2), wan: (4, 1), sd3: (8, 0), dit: (3, 0), pixart: (3, 0), qwen_image: (5, 2), qwen3: (0, 1)}


def sites(recorder):
    return sum(len(recorder.calls(op)) for op in MODULATED), len(recorder.calls("qk_norm_rope"))


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (2, torch.float32)], ids=str)
@pytest.mark.parametrize("make", SITES)
@torch.no_grad()
def test_every_norm_and_rotation_is_fused(make, batch, dtype, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs = build(make, device, dtype, batch)
    recorder = NormsAndRotations(functionalize=False)
    assert_same_behaviour(torch.compile(model, backend=recorder), model, kwargs=inputs)
    assert sites(recorder) == SITES[make] and not recorder.calls("rope")


@pytest.mark.parametrize("make", [flux, wan])
@torch.no_grad()
def test_one_graph_serves_other_sizes(make, device):
    model, _ = build(make, device, torch.float32)
    recorder = NormsAndRotations(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    for batch, tokens in ((2, 6), (3, 10), (4, 14)):
        assert_same_behaviour(compiled, model, kwargs=build(make, device, torch.float32, batch, tokens)[1])
    assert len(recorder.graphs) == 2 and sites(recorder) == tuple(2 * count for count in SITES[make])


@pytest.mark.parametrize("make", [flux, wan])
def test_training_keeps_the_ops_that_have_gradients(make, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs = build(make, device, torch.float32)
    recorder = NormsAndRotations(functionalize=False)
    assert_same_behaviour(torch.compile(model, backend=recorder, fullgraph=True), model, kwargs=inputs)
    assert sites(recorder) == (0, 0) and len(recorder.calls("rope")) == SITES[make][1]


@pytest.mark.parametrize("make", [flux, wan])
@torch.no_grad()
def test_with_activations_in_fp8_the_norms_round_them(make, device):
    model, inputs = build(make, device, torch.bfloat16, tokens=40)
    dense, recorder = model(**inputs).sample.float(), Recorder(functionalize=False)
    opweld.quantize(model, "fp8", activations="fp8")
    found, eager = (each(**inputs).sample.float() for each in (torch.compile(model, backend=recorder), model))
    assert (found - dense).norm() < 1.3 * (eager - dense).norm()
    assert recorder.calls("norm_quantize") and recorder.calls("scaled_qkv")


@pytest.mark.gpu
@pytest.mark.parametrize("make", [flux, wan])
@torch.no_grad()
def test_through_inductor(make):
    model, inputs = build(make, "cuda", torch.bfloat16)
    compiled = torch.compile(model, backend="opweld", options=ALWAYS, fullgraph=True)
    assert_same_behaviour(compiled, model, kwargs=inputs)
    assert {"modulated_norm", "qk_norm_rope"} <= ops_run(compiled, **inputs)
