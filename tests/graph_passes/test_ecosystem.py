"""opweld among the other things that a torch program uses."""

import io
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import opweld
from tests.distributed.ranks import without_cpp
from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, assert_same_behaviour, check, ops_run
from tests.graph_passes.test_decoding import assert_decodes_alike, small_model
from tests.graph_passes.test_models import Logits
from tests.models import VOCABULARY, padded_batch, tiny_model


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.weight = torch.nn.Parameter(torch.randn(16)), torch.nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        heads = opweld.matmul(opweld.rms_norm(x, self.gain, 1e-6), self.weight)
        return opweld.swiglu(opweld.scaled_dot_product_attention(heads, heads, x, is_causal=True, softcap=5.0), x)


@pytest.mark.parametrize("decompose", [False, True])
def test_an_exported_program_is_saved_and_runs_at_another_length(decompose, randn, device):
    block, file = Block().to(device), io.BytesIO()
    shapes = {"x": {2: torch.export.Dim("length", max=4096)}}
    program = torch.export.export(block, (randn(2, 3, 9, 16, grad=False),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decompose else program, file)
    file.seek(0)
    loaded, x = torch.export.load(file), randn(2, 3, 21, 16)
    assert {"opweld.rms_norm.default", "opweld.flash_attention.default"} <= {str(n.target) for n in loaded.graph.nodes}
    ours, expected = loaded.module()(x), block(x)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (ours, expected)))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_inference_mode(family, device):
    model, recorder = Logits(tiny_model(family, device=device)), Recorder()
    with torch.inference_mode():
        batch = padded_batch(device=device)
        assert_close([torch.compile(model, backend=recorder, fullgraph=True)(**batch)], [model(**batch)])
    assert recorder.fused["attention"] == 2


def attend_and_gate(x, gain):
    x = F.rms_norm(x, (16,), gain, 1e-6)
    return F.silu((x @ x.mT / 4).softmax(-1) @ x) * x.sin()


def test_one_compiled_function_goes_in_and_out_of_each_mode(randn, device):
    """Through Inductor, whose code calls the ops without the dispatcher."""
    compiled = torch.compile(attend_and_gate, backend="opweld", options=ALWAYS, fullgraph=True)
    modes = [(torch.inference_mode(), None), (torch.autocast(device, torch.bfloat16), torch.bfloat16)]
    for mode, precision in (*modes, (torch.enable_grad(), None)):
        with mode, without_cpp:
            operands = randn(2, 3, 19, 16), randn(16)
            assert_same_behaviour(compiled, attend_and_gate, operands, precision=precision)
            assert {"rms_norm", "flash_attention"} <= ops_run(compiled, *operands)


def test_a_decode_step_in_inference_mode_writes_its_cache(device):
    model, recorder = small_model("llama", device, num_hidden_layers=1), Recorder()
    with torch.inference_mode():
        assert_decodes_alike(model, torch.compile(model, backend=recorder, fullgraph=True), prompt=5, steps=2)
    assert recorder.fused["cache"] == 1


def test_the_ops_run_on_tensors_of_inference_mode(randn, device):
    block, x = Block().to(device), randn(2, 3, 9, 16, grad=False)
    with torch.inference_mode():
        result = block(x.clone())
    torch.testing.assert_close(result, block(x))


def test_lora_trains_its_adapters(device):
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = Logits(peft.get_peft_model(tiny_model("llama", device=device), settings))
    sites = {"lora": 6, "norm": 5, "attention": 2, "rope": 2}
    declined = None
    if device == "cuda":  # float32 base layers stay apart from their adapters, and both read an MLP's activation.
        sites, declined = sites | {"lora": 8, "linear": 4, "glu": 2}, "its `mul` is also used elsewhere"
    check(model, **padded_batch(device=device), fused=sites, declined=declined, functionalize=False)


def test_the_trainer_trains_and_saves_a_model_that_is_compiled_in_place(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, VOCABULARY, (8, 12))]
    settings = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=2, max_steps=4, logging_steps=1)

    def losses_of(model):
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    eager, ours, recorder = tiny_model("llama"), tiny_model("llama"), Recorder(functionalize=False)
    ours.compile(backend=recorder)
    assert losses_of(eager) == pytest.approx(losses_of(ours), rel=1e-4)
    assert recorder.fused["attention"] == 2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), ours.cpu().state_dict(), rtol=0, atol=0)


def test_threads_share_a_compiled_model(device):
    """Not with `fullgraph`: in torch 2.11 its threads race on a global flag, and can leave Dynamo off for good."""
    model, recorder = Logits(tiny_model("llama", device=device)), Recorder()
    compiled = torch.no_grad()(torch.compile(model, backend=recorder))
    batches = [
        padded_batch(device=device) | {"input_ids": torch.randint(3, VOCABULARY, (2, 19), device=device)}
        for _ in range(8)
    ]
    compiled(**batches[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: compiled(**batch), batches))
    assert_close(results, [model(**batch) for batch in batches])
    assert recorder.fused["attention"] == 2


@pytest.mark.gpu
def test_ops_follow_the_current_stream(randn):
    """The input is written late on that stream, so a launch on any other would read zeros."""
    block, x, stream = Block().cuda(), randn(2, 3, 9, 16, grad=False), torch.cuda.Stream()
    expected = block(x)
    for _ in range(3):  # The third call is a replay.
        late = torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            result = block(late.copy_(x))
        stream.synchronize()
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
