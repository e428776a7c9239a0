"""Writes the checkpoints in `written/` with opweld, and with the libraries too heavy to install for every test run.

    pip install auto-round gptqmodel nvidia-modelopt torchao
    GPTQMODEL_CPU_WORKERS=2 python -m tests.checkpoints.write_fixtures NAME

One NAME a process, since the libraries patch transformers.
Beside each goes `logits.safetensors`: what a float32 model gives with the weights as the library itself decodes them.
"""

import copy
import itertools
import json
import math
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from opweld import QuantizedWeight
from opweld.custom_ops.gemm.quantized.rounding import round_matrix
from opweld.quantization.weight_slots import find_slots
from tests.checkpoints.support import EVERY_LAYOUT, TOKENS, WRITTEN, linear_layers, random_matrix, small_model

_KEPT = ("config.json", "model.safetensors", "quantize_config.json", "hf_quant_config.json")


def gptqmodel(work, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    dense = _saved_with_tokenizer(work)
    quantizer = GPTQModel.load(str(work / "dense"), QuantizeConfig(**settings, device="cpu", offload_to_disk=False))
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in torch.randint(3, 32, (8, 64)).tolist()]
    quantizer.quantize(samples, backend=BACKEND.TORCH)
    quantizer.save(str(work / "out"))
    loaded = GPTQModel.load(str(work / "out"), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    weights = {}
    for name, layer in loaded.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            weights[f"{name}.weight"] = layer.dequantize_weight().T
    return dense, weights


def gptqmodel_fp8(work):
    """Each of its three methods."""
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization.config import FP8Config

    dense = _saved_with_tokenizer(work)
    dynamic = {
        r"-:(?i).*VISUAL": {},
        r"+:.*\.mlp\.": {"weight_scale_method": "block", "weight_block_size": [16, 32]},
        r"+:.*\.o_proj": {"weight_scale_method": "tensor"},
    }
    settings = FP8Config(weight_scale_method="row", dynamic=dynamic, device="cpu", offload_to_disk=False)
    quantizer = GPTQModel.load(str(work / "dense"), settings)
    quantizer.quantize(None, backend=BACKEND.FP8_TORCH)
    quantizer.save(str(work / "out"))
    # In float32, since it casts the scales to the model's dtype.
    loaded = GPTQModel.load(str(work / "out"), device="cpu", backend=BACKEND.FP8_TORCH, dtype=torch.float32).model
    layers = {name: layer for name, layer in loaded.named_modules() if hasattr(layer, "weight_scale_inv")}
    return dense, {f"{name}.weight": layer.dequantize_weight(dtype=torch.float32).T for name, layer in layers.items()}


def auto_round(work, format, **settings):
    from auto_round import AutoRound

    dense = _saved_with_tokenizer(work)
    AutoRound(str(work / "dense"), iters=0, disable_opt_rtn=True, device_map="cpu", **settings).quantize_and_save(
        str(work / "out"), format=format
    )
    (config,) = (work / "out").rglob("config.json")
    config.parent.rename(work / "moved")
    shutil.rmtree(work / "out", ignore_errors=True)
    (work / "moved").rename(work / "out")
    tensors, weights = load_file(work / "out/model.safetensors"), {}
    for name, layer in linear_layers(dense).items():
        own = settings | settings.get("layer_config", {}).get(name, {})
        parts = {part: tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")}
        weights[f"{name}.weight"] = _auto_round_weight(layer, parts, format, own["bits"], own["group_size"]).T
    return dense, weights


def _auto_round_weight(layer, parts, format, bits, group):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    parts["scales"] = parts["scales"].float()
    if "awq" in format:
        return dequantize_gemm(*parts.values(), bits, group)
    kernels = qlinear_torch_zp if "auto_gptq" in format else qlinear_torch
    packed = kernels.QuantLinear(bits, group, layer.in_features, layer.out_features, False).float()
    packed.load_state_dict(parts)
    return packed(torch.eye(layer.in_features))


def modelopt(work, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    dense = small_model("llama", dtype=torch.float16)
    model = copy.deepcopy(dense)
    model.config.architectures = [type(model).__name__]
    settings = copy.deepcopy(getattr(mtq, recipe))
    mtq.quantize(model, settings, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=work / "out")
    tensors, weights = load_file(work / "out/model.safetensors"), {}
    for key, scale in tensors.items():
        if key.endswith(".weight_scale"):
            name = key.removesuffix("_scale")
            codes = tensors[name]
            if codes.dtype == torch.uint8:
                packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
                weights[name] = packed.dequantize(scale=scale, double_scale=tensors[f"{key}_2"], block_sizes={-1: 16})
            else:
                weights[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1))
    return dense, weights


def torchao_gpt_oss(work):
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = small_model("gpt_oss", dtype=torch.bfloat16)
    tensors, weights = dense.state_dict(), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        scales, codes = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        scales, blocks = scales.view(torch.uint8), codes.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    dense.config.save_pretrained(work / "out")
    config = json.loads((work / "out/config.json").read_text())
    config["quantization_config"] = transformers.Mxfp4Config().to_dict()
    (work / "out/config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, work / "out/model.safetensors")
    return dense, weights


def opweld_v1(work):
    """Every layout once. What a release has written must never be written again: it shows that old files still open."""
    assert not (WRITTEN / "opweld-v1").exists()
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    layers = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    dense = small_model("gpt_oss", dtype=torch.bfloat16, **sizes, **layers)
    model, weights = copy.deepcopy(dense), {}
    slots = [slot for slot in find_slots(model).values() if slot.module_name != "lm_head"]
    for number, (slot, layout) in enumerate(zip(slots, EVERY_LAYOUT, strict=True)):
        *experts, outputs, inputs = slot.dense.shape
        packed, values = zip(*(random_matrix(outputs, inputs, *layout) for _ in range(math.prod(experts))), strict=True)
        order = torch.rand(*experts, inputs).argsort() if number in (0, 5) else None
        value = torch.stack(values).view(slot.dense.shape)[..., slot.rows("cpu").argsort(), :]
        if order is not None:
            value = value.take_along_dim(order.argsort()[..., None, :], -1)
        weights[slot.name] = value.mT if slot.transposed else value
        slot.fill(QuantizedWeight.stack(packed) if experts else packed[0], order)
    model.save_pretrained(work / "out")
    return dense, weights


def opweld_v2(work):
    """Likewise."""
    assert not (WRITTEN / "opweld-v2").exists()
    dense = small_model("llama", dtype=torch.bfloat16, intermediate_size=144)
    model, weights = copy.deepcopy(dense), {}
    layouts = itertools.cycle(itertools.product((None, 0.02), ("fp8-block128", "fp8", "int8")))
    slots = [slot for slot in find_slots(model).values() if slot.module_name != "lm_head"]
    for slot, (input_scale, format) in zip(reversed(slots), layouts, strict=False):
        rounded = round_matrix(slot.dense.detach(), format)
        weights[slot.name] = QuantizedWeight.from_codes(*rounded).dequantize()
        slot.fill(QuantizedWeight.from_codes(*rounded, rounds_input=True, input_scale=input_scale))
    model.save_pretrained(work / "out")
    return dense, weights


def _saved_with_tokenizer(work):
    """In bfloat16, to which the libraries would round it on a CPU."""
    dense = small_model("llama", dtype=torch.bfloat16)
    dense.save_pretrained(work / "dense")
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *(f"w{number}" for number in range(27))]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    tokenizer.eos_token = "[SEP]"
    tokenizer.save_pretrained(work / "dense")
    return dense


_EIGHT_BIT_DOWN = {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}}
WRITERS = {
    "gptqmodel-v1-act-order": partial(gptqmodel, bits=4, group_size=32, sym=False, desc_act=True),
    "gptqmodel-v2-mixed": partial(
        gptqmodel, bits=4, group_size=32, sym=False, format="gptq_v2", dynamic={r"+:.*\.mlp\.": {"bits": 8}}
    ),
    "gptqmodel-fp8": gptqmodel_fp8,
    "auto-round-gptq": partial(auto_round, format="auto_gptq", bits=4, group_size=32, sym=True),
    "auto-round-awq": partial(auto_round, format="auto_awq", bits=4, group_size=32, sym=False),
    "auto-round-mixed": partial(
        auto_round, format="auto_round:gptqmodel", bits=4, group_size=32, sym=False, layer_config=_EIGHT_BIT_DOWN
    ),
    "modelopt-nvfp4": partial(modelopt, recipe="W4A16_NVFP4_CFG"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "torchao-gpt-oss": torchao_gpt_oss,
    "opweld-v1": opweld_v1,
    "opweld-v2": opweld_v2,
}


def write(name):
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        dense, weights = WRITERS[name](work)
        assert weights and not dense.float().load_state_dict(weights, strict=False).unexpected_keys
        (WRITTEN / name).mkdir(exist_ok=True)
        for file in (work / "out").iterdir():
            if file.name in _KEPT:
                shutil.copyfile(file, WRITTEN / name / file.name)
    # Built anew, since a cast from 16 bits would have rounded the rotary frequencies.
    exact = transformers.AutoModelForCausalLM.from_config(dense.config, dtype=torch.float32).eval()
    exact.load_state_dict(dense.state_dict())
    save_file({"logits": exact(TOKENS).logits.detach()}, WRITTEN / name / "logits.safetensors")


if __name__ == "__main__":
    write(sys.argv[1])
