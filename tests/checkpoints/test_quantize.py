"""`opweld.quantize`, and what can be done with a quantised model."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import opweld
from opweld import QuantizedLinear, QuantizedWeight
from tests.checkpoints.support import (
    TOKENS,
    WRITTEN,
    assert_same_logits,
    dequantized_copy,
    logits,
    packed_layers,
    small_model,
)
from tests.graph_passes.harness import Recorder, assert_close

pytestmark = pytest.mark.newest

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP, EXPERTS = ["gate_proj", "up_proj", "down_proj"], ["packed_up", "packed_down"]


def last_names(model):
    return sorted(name.rpartition(".")[2] for name in packed_layers(model))


@pytest.mark.parametrize(
    ("family", "format", "names"),
    [
        ("llama", "int4-group32", ATTENTION + MLP),
        ("gpt2", "int8", ["c_attn", "c_proj", "c_fc", "c_proj"]),
        ("gpt_oss", "mxfp4", ATTENTION + EXPERTS),
        ("mixtral", "nvfp4", ATTENTION + EXPERTS),
        ("qwen3_next", "fp8", ["in_proj_qkvz", "in_proj_ba", "out_proj", *MLP, *EXPERTS]),
    ],
)
def test_rounds_all_but_the_head_and_the_routers(family, format, names, device):
    dense = small_model(family, device=device, use_cache=False)
    model = copy.deepcopy(dense)
    assert opweld.quantize(model, format) is model
    assert last_names(model) == sorted(names)
    twin = dequantized_copy(dense, model)
    assert_same_logits(model, twin)
    for exact, rounded in zip(dense.parameters(), twin.parameters(), strict=True):
        assert (rounded - exact).norm() < (0.15 if "4" in format else 0.04) * exact.norm()


def test_a_gating_that_the_kernels_lack_still_sees_its_rows_interleaved(device):
    dense = small_model("gpt_oss", device=device)
    dense.model.layers[0].mlp.experts._apply_gate = lambda both: both[..., ::2].tanh() * both[..., 1::2]
    model = opweld.quantize(copy.deepcopy(dense), "int8")
    assert_same_logits(model, dequantized_copy(dense, model))


def test_skip_and_head():
    model = opweld.quantize(small_model(), "int8", skip=["layers.*.mlp", "o_proj"], head=True)
    assert last_names(model) == ["k_proj", "lm_head", "q_proj", "v_proj"]
    opweld.quantize(model, "fp8", skip="down_proj")
    assert [layer.layout for layer in packed_layers(model).values()].count("v1:fp8") == 3


def test_layers_whose_weight_the_model_reads_stay_dense(device):
    config = transformers.T5Config(vocab_size=32, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    model, tokens = transformers.T5ForConditionalGeneration(config).to(device).eval(), TOKENS.to(device)
    expected = model(tokens, decoder_input_ids=tokens).logits
    assert "wo" not in last_names(opweld.quantize(model, "int8"))
    assert (model(tokens, decoder_input_ids=tokens).logits - expected).norm() < 0.02 * expected.norm()


def test_mambas_time_step_stays_dense():
    config = transformers.MambaConfig(vocab_size=32, hidden_size=32, num_hidden_layers=1)
    dense = transformers.MambaForCausalLM(config).eval()
    model = opweld.quantize(copy.deepcopy(dense), "int8")
    assert last_names(model) == ["in_proj", "out_proj", "x_proj"]
    assert_same_logits(model, dequantized_copy(dense, model))


@torch.no_grad()
def test_plain_modules_keep_their_hooks(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 1)
    dense, calls = nn.Sequential(nn.Linear(20, 32), encoder).to(device).eval(), []
    model = copy.deepcopy(dense)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert last_names(opweld.quantize(model, "fp8-block128")) == ["0", "linear1", "linear2"]
    x = torch.randn(2, 5, 20, device=device)
    assert_same_logits(model(x), dequantized_copy(dense, model)(x))
    assert calls == [1]


def spoil(model):
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = torch.inf


@pytest.mark.parametrize(
    ("prepare", "arguments", "message"),
    [
        (None, {"format": "int3"}, "format is 'int3'"),
        (None, {"skip": ["q_pro"]}, "skip has 'q_pro', which names nothing"),
        (None, {"skip": "layers"}, "no dense linear layer left"),
        (None, {"head": True}, "no output layer with a weight of its own"),
        (spoil, {}, "mlp.down_proj.weight: weight is infinite or NaN"),
        (lambda model: model.model.layers[0].mlp.to("meta"), {}, "gate_proj.weight is on the meta device"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(prepare, arguments, message):
    model = small_model(tie_word_embeddings=True)
    if prepare:
        prepare(model)
    parameters, config = list(map(id, model.parameters())), model.config.to_dict()
    with pytest.raises(ValueError, match=message):
        opweld.quantize(model, **{"format": "int4"} | arguments)
    assert (list(map(id, model.parameters())), model.config.to_dict()) == (parameters, config)


def test_a_layer_checks_its_parts_and_its_input():
    weight = QuantizedWeight.quantize(torch.randn(8, 16), "int8")
    assert QuantizedLinear(weight, order=torch.arange(16)).order is None
    with pytest.raises(ValueError, match="must be a permutation of the 16 inputs"):
        QuantizedLinear(weight, order=torch.zeros(16, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"bias is of shape \[7\]"):
        QuantizedLinear(weight, torch.zeros(7))
    with pytest.raises(ValueError, match="must be a matrix"):
        QuantizedLinear(QuantizedWeight.stack([weight]))
    with pytest.raises(ValueError, match=r"x is of shape \[17\]"):
        QuantizedLinear(weight, order=torch.arange(16).flip(0))(torch.zeros(17))


@pytest.mark.parametrize("name", ["gptqmodel-v1-act-order", "torchao-gpt-oss"])
def test_survives_moves_casts_and_copies(name, device):
    model = opweld.load_quantized(WRITTEN / name, "cpu", torch.float32).to(device)
    expected, weights = logits(model), [layer.dequantize() for layer in packed_layers(model).values()]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), expected)
        assert len(list(twin.buffers())) == len(list(model.buffers()))
    assert_close([logits(model.half())], [expected.half()])
    assert all(map(torch.equal, weights, (layer.dequantize() for layer in packed_layers(model).values())))


def traced(model):
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    assert torch.equal(logits(compiled), logits(model))
    (graph,) = graphs
    return lambda op: [node for node in graph.graph.nodes if op in str(node.target) and node.op != "placeholder"]


def test_siblings_reach_the_backend_with_one_input_and_one_order(device):
    calls = traced(opweld.load_quantized(WRITTEN / "gptqmodel-v1-act-order", device))("quantized_linear")
    assert len(calls) == 7
    assert len({(gather.target, *gather.args) for gather in (call.args[0] for call in calls[:3])}) == 1
    calls = traced(opweld.quantize(small_model("gpt_oss", device=device), "mxfp4"))
    assert len({call.args[0] for call in calls("quantized_linear")[:3]}) == 1
    assert len(calls("quantized_moe")) == 1


@pytest.mark.parametrize("name", ["gptqmodel-v1-act-order", "torchao-gpt-oss"])
def test_accelerate_generates_the_same_tokens(name, monkeypatch, device):
    recorder = Recorder(functionalize=False)
    monkeypatch.setattr("opweld.hf.steps.backend", lambda module, inputs, **_: recorder(module, inputs))
    model = opweld.load_quantized(WRITTEN / name, device, torch.float32)
    settings = {"input_ids": TOKENS.to(device), "max_new_tokens": 5, "eos_token_id": None}
    expected = model.generate(**settings)
    assert torch.equal(opweld.accelerate(model).generate(**settings), expected)
    assert len(recorder.graphs) == 2


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, generator = base, torch.Generator().manual_seed(0)
        self.down = nn.Parameter(0.1 * torch.randn(base.in_features, 2, generator=generator))
        self.up = nn.Parameter(0.1 * torch.randn(2, base.out_features, generator=generator))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def lora_gradients(model, device):
    attention = model.requires_grad_(False).model.layers[0].self_attn
    attention.v_proj = Lora(attention.v_proj).to(device)
    model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_lora_gets_the_gradients_that_it_would_over_dense_weights(family, device):
    dense = small_model(family, device=device)
    model = opweld.quantize(copy.deepcopy(dense), "int4-group32")
    twin = dequantized_copy(dense, model)
    assert_close(lora_gradients(model, device), lora_gradients(twin, device))


def test_peft_trains_saves_and_reloads_an_adapter(tmp_path, device):
    peft = pytest.importorskip("peft")
    base, tokens = opweld.load_quantized(WRITTEN / "gptqmodel-v1-act-order", device, torch.float32), TOKENS.to(device)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(trained) == 2 * 7
    optimizer, losses = torch.optim.SGD(trained, lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))
