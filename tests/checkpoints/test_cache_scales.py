"""A checkpoint's KV-cache scales, from its files to the caches that use them."""

import pytest
import torch
from transformers import DynamicCache

import opweld
from tests.checkpoints.support import dense_tensors, linear_layers, small_model, write_checkpoint
from tests.hf.batching.support import alone, batched

pytestmark = pytest.mark.newest

# Small enough for many keys and values to saturate.
SCALES = torch.tensor([[[2.0**-11, 2.0**-10], [2.0**-12] * 2], [[2.0**-9] * 2, [2.0**-11, 2.0**-13]]])
DETAILS = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def write(folder, spelling="{side}_scale", scales=SCALES, head_dim=64, **settings):
    model = small_model(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, head_dim=head_dim)
    tensors = dense_tensors(model, folder / "dense")
    for name in linear_layers(model):
        tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale"] = torch.tensor(1 / 64)
    for layer, sides in enumerate(scales):
        for side, scale in zip("kv", sides, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{spelling.format(side=side)}"] = scale
    return write_checkpoint(folder / "fp8", model.config, {"quant_method": "fp8", **settings}, tensors)


class Rounding(DynamicCache):
    """What the checkpoint was calibrated for."""

    def update(self, keys, values, layer_idx, *args, **kwargs):
        scales = SCALES[layer_idx, :, :, None, None].to(keys.device)
        codes = (torch.stack((keys, values), 1) / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return super().update(*(codes.float() * scales).unbind(1), layer_idx, *args, **kwargs)


@pytest.mark.slow
def test_generate_and_the_engine_round_the_cache_as_it_was_calibrated(tmp_path, device):
    ours, plain = (opweld.load_quantized(write(tmp_path), device, torch.float32) for _ in range(2))
    prompts = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [27, 18, 28, 18]]
    prompt = torch.tensor(prompts[:1], device=device)
    found = opweld.accelerate(ours).generate(prompt, **DETAILS)
    expected = plain.generate(prompt, past_key_values=Rounding(), **DETAILS)
    assert found.past_key_values.format == "fp8-static"
    error, gap = (
        (torch.cat(each.logits) - torch.cat(expected.logits)).norm()
        for each in (found, plain.generate(prompt, **DETAILS))
    )
    assert error < 0.01 * gap
    with torch.no_grad():
        token = found.sequences[:, -1:]
        next_logits = [
            model(token, past_key_values=each.past_key_values).logits
            for model, each in ((ours, found), (plain, expected))
        ]
    assert (next_logits[0] - next_logits[1]).norm() < 0.01 * gap
    assert batched(ours, prompts, 4) == alone(ours, prompts, 4)


@pytest.mark.parametrize("spelling", ["{side}_scale", "{side}_proj.{side}_scale", "{side}_proj.output_scale"])
def test_the_scales_are_read_and_saved(spelling, tmp_path):
    opweld.load_quantized(write(tmp_path, spelling), "cpu").save_pretrained(tmp_path / "saved")
    scales = opweld.load_quantized(tmp_path / "saved", "cpu").config.kv_cache_scales
    assert scales == {"0": SCALES[0].tolist(), "1": SCALES[1].tolist()}
    for folder in ("fp8", "saved"):
        model = opweld.accelerate(opweld.load_quantized(tmp_path / folder, "cpu", activations="16-bit"))
        assert model._opweld_generation.format == "16-bit"


@pytest.mark.parametrize("obstacle", [{"head_dim": 16}, {"scales": SCALES[:1]}])
def test_a_model_that_cannot_use_them_says_so(obstacle, tmp_path, caplog):
    model = opweld.accelerate(opweld.load_quantized(write(tmp_path, **obstacle), "cpu"))
    assert model._opweld_generation.format == "16-bit" and model.config._attn_implementation == "sdpa"
    assert "KV-cache scales are not used" in caplog.text


def test_other_caches_and_bad_scales_are_named(tmp_path):
    with pytest.warns(UserWarning, match="KV cache is not in FP8"):
        model = opweld.load_quantized(write(tmp_path, kv_cache_scheme={"type": "int", "num_bits": 8}), "cpu")
    with pytest.raises(ValueError, match="needs a checkpoint's scales, and layer 0 has none"):
        opweld.accelerate(model, cache="fp8-static")
    with pytest.raises(ValueError, match=r"self_attn\.k_scale must be positive and finite"):
        opweld.load_quantized(write(tmp_path, scales=SCALES * 0), "cpu")
