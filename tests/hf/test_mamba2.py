"""Unmodified models with Mamba-2 layers. `batching/test_models.py` has them in the engine too."""

import copy
import re

import peft
import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code

import opweld
from opweld.hf.generation.masks import CACHE_ARGUMENT
from opweld.hf.generation.refusals import cache_argument_of
from tests.graph_passes.harness import ALWAYS, Recorder, assert_close, assert_same_behaviour, check, launches
from tests.graph_passes.test_models import Logits
from tests.hf.batching.support import alone, batched, mixed_prompts, prompts_of, small
from tests.hf.support import DETAILS, assert_generates_alike, notices, prompt, twins
from tests.marks import slow_among
from tests.models import padded_batch, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once]

HYBRIDS = ["granitemoehybrid", "nemotron_h", "falcon_h1"]
FAMILIES = [*HYBRIDS, "mamba2"]
SCANS = {"granitemoehybrid": 1, "nemotron_h": 1, "falcon_h1": 2, "mamba2": 2}


@pytest.mark.parametrize("family", slow_among(FAMILIES, ["nemotron_h", "falcon_h1", "mamba2"]))
def test_results_and_gradients(family, device):
    model, recorder = Logits(tiny_model(family, device=device).train()), Recorder(functionalize=False)
    compiled = torch.compile(model, backend=recorder, fullgraph=True)
    assert_same_behaviour(compiled, model, kwargs=padded_batch(2, 70, device))
    assert recorder.fused["ssm"] == recorder.fused["conv"] == len(recorder.calls("ssm_chunk_scan")) == SCANS[family]
    assert not recorder.reasons


@torch.no_grad()
def test_one_graph_serves_all_lengths(device):
    model, recorder = Logits(tiny_model("granitemoehybrid", device=device, num_hidden_layers=1)), Recorder(False)
    compiled = torch.compile(model, backend=recorder, dynamic=True, fullgraph=True)
    for batch, length in [(2, 19), (3, 140), (5, 3)]:
        assert_same_behaviour(compiled, model, kwargs=padded_batch(batch, length, device))
    assert len(recorder.graphs) == len(recorder.calls("ssm_chunk_scan")) == 1


@torch.no_grad()
def test_float16_is_scanned_in_float32(device):
    """These results are past float16's range, as a trained model's can be before their norm."""
    scan = transformers.models.mamba2.modeling_mamba2.mamba2_chunk_scan
    x, dt = torch.full((1, 9, 2, 4), 3e4, device=device).half(), torch.ones(1, 9, 2, device=device).half()
    B, A, recorder = torch.ones(1, 9, 1, 8, device=device).half(), -torch.ones(2, device=device), Recorder()
    actual = torch.compile(lambda: scan(x, dt, A, B, B, 4), backend=recorder, fullgraph=True)()
    assert_close([actual], [scan(x, dt, A, B, B, 4)])
    assert recorder.fused == {"ssm": 1}
    assert actual.min() > torch.finfo(torch.float16).max


def test_what_is_declined_says_why(device):
    model = tiny_model("mamba2", device=device, num_hidden_layers=1, state_size=257)
    report = opweld.explain.on("sm_90")(Logits(model), **padded_batch(device=device))
    assert [site.reason for site in report.declined if site.kind == "ssm"] == ["its state is too large for the kernel"]


def test_the_first_mamba_is_not_taken_for_the_second():
    config = transformers.JambaConfig(vocab_size=32, hidden_size=32, num_hidden_layers=1, num_experts=1)
    with pytest.raises(ValueError, match=r"static cache|must hold only"):
        opweld.accelerate(transformers.JambaForCausalLM(config))


@pytest.mark.parametrize("family", slow_among(FAMILIES, ["falcon_h1", "nemotron_h"]))
def test_padded_prompts_of_any_length_generate_in_two_graphs(family, recorder, device, caplog):
    recorder.functionalize = False
    ours, plain = twins(family, device)
    if cache_argument_of(plain) != CACHE_ARGUMENT:
        assert_generates_alike(ours, plain, **prompt(19, device))
        assert "a newer one is needed" in notices(caplog)[0]
        return
    for length in (19, 70, 2):
        assert_generates_alike(ours, plain, **prompt(length, device))
    assert not notices(caplog)
    assert not recorder.reasons
    assert len(recorder.graphs) == 2
    assert len(recorder.calls("ssm_chunk_scan")) == len(recorder.calls("selective_state_update")) == SCANS[family]
    assert len(recorder.calls("causal_conv1d_update")) == SCANS[family]


@pytest.mark.parametrize("family", HYBRIDS)
def test_beams_and_a_kept_cache(family, steps, device, caplog):
    ours, plain = twins(family, device)
    settings = prompt(9, device) | {"num_beams": 2, "num_return_sequences": 2}
    assert torch.equal(ours.generate(**settings), plain.generate(**settings))
    actual, expected = assert_generates_alike(ours, plain, **prompt(9, device, batch=1))
    ids = torch.cat((expected.sequences, expected.sequences[:, 3:6]), 1)
    mask = torch.nn.functional.pad(prompt(9, device, batch=1)["attention_mask"], (0, 7), value=1)
    actual, expected = (
        model.generate(ids, attention_mask=mask, max_new_tokens=3, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]}, **DETAILS)
        for model, first in ((ours, actual), (plain, expected))
    )
    assert_close(actual.logits, expected.logits)
    assert steps[-3:] == [4, 1, 1]
    assert not notices(caplog)


def test_states_beside_keys_need_a_16_bit_cache(device):
    with pytest.raises(ValueError, match="states beside its keys"):
        twins("falcon_h1", device, "fp8", head_dim=64)


@pytest.mark.parametrize("family", slow_among(FAMILIES, ["granitemoehybrid", "nemotron_h", "mamba2"]))
def test_the_engine_compiles_twice(family, recorder, device):
    recorder.functionalize = False
    ours, plain = twins(family, device)
    for prompts, pages in ((mixed_prompts(), 40), (prompts_of(70), 99)):
        assert batched(ours, prompts, 3, small(pages, tokens=64)) == alone(plain, prompts, 3)
    assert len(recorder.graphs) == 2
    assert len(recorder.calls("ssm_varlen_update")) == 2 * SCANS[family]


@torch.no_grad()
def test_a_decode_step_updates_the_state_in_place(device, randn):
    model = tiny_model("granitemoehybrid", dtype=torch.bfloat16, device=device)
    layer, hidden = model.model.layers[0], randn(3, 2, 1, 64, dtype=torch.bfloat16, grad=False)

    def run(step):
        cache = transformers.StaticCache(model.config, 32)
        model(padded_batch(device=device)["input_ids"], **{CACHE_ARGUMENT: cache})
        outputs = [step(x.clone(), **{CACHE_ARGUMENT: cache}) for x in hidden]
        return [*outputs, cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]]

    actual, (code,) = run_and_get_code(run, torch.compile(layer, backend="opweld", options=ALWAYS, fullgraph=True))
    assert_close(actual, run(layer), torch.bfloat16)
    chain = launches(code)
    assert chain.count("causal_conv1d_update") == chain.count("selective_state_update") == 1
    assert not re.search(r"empty_strided\w*\(\(2, 8, 16, 8\)", code), "the state is copied"


def update(state, x, dt, A, B, *, between=lambda state, new: 0, written=lambda state: state):
    new = state.clone()
    y = opweld.selective_state_update(new, x, dt, A, B, B)
    seen = between(state, new)
    return y + seen, written(state).copy_(new) + 1


@pytest.mark.parametrize(
    ("changes", "copies"),
    [
        ({}, 0),
        ({"between": lambda state, new: state[0].sum()}, 1),
        ({"between": lambda state, new: state.mul_(2).sum()}, 1),
        ({"between": lambda state, new: new.mul_(2).sum()}, 1),
        ({"written": lambda state: state.mT}, 1),
    ],
)
def test_an_update_of_a_copy_that_is_written_back_needs_no_copy(changes, copies, randn):
    """Newer releases write the step so."""
    state, x, A, B = (randn(*shape, grad=False) for shape in ((2, 1, 4, 4), (2, 1, 4), (1, 4, 4), (2, 1, 4)))
    recorder = check(lambda *operands: update(*operands, **changes), state, x, x.abs(), -A.abs(), B, fused={})
    assert len(recorder.calls("clone")) == copies


@pytest.mark.slow
def test_a_deep_model_generates_and_batches_through_inductor(device, gpu_kernels, caplog):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    ours, plain = twins("granitemoehybrid", device, options=ALWAYS, **layers)
    for length in (19, 70):
        assert_generates_alike(ours, plain, **prompt(length, device))
    assert batched(ours, prompts_of(40, 3), 3, small(tokens=64)) == alone(plain, prompts_of(40, 3), 3)
    assert not notices(caplog)


@pytest.mark.slow
def test_adapters_train_under_autocast(recorder, device):
    config = peft.LoraConfig(target_modules=["in_proj", "q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    plain = peft.get_peft_model(tiny_model("granitemoehybrid", device=device), config).train()
    batch, gradients = padded_batch(2, 70, device), []
    for model in (opweld.accelerate(copy.deepcopy(plain)), plain):
        with torch.autocast(device, torch.bfloat16):
            model(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
        gradients.append([torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])])
    assert_close(*gradients, precision=torch.bfloat16)
    assert recorder.fused["ssm"] == 1
