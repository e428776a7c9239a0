"""Whatever is done to a model between two calls takes effect, and a call that is not accelerated says why."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import opweld
from tests.graph_passes.harness import assert_close, cases
from tests.hf.support import DETAILS, QUANTIZABLE, assert_generates_alike, notices, prompt, twins
from tests.models import CONFIGS, padded_batch, tiny_model


def steer(module, args, output):
    return output * -3


def mlp(model):
    return model.model.layers[0].mlp


def prune(model, _):
    for layer in (mlp(model).gate_proj, mlp(model).up_proj):
        layer.weight.data = layer.weight.data[:48].clone()
    mlp(model).down_proj.weight.data = mlp(model).down_proj.weight.data[:, :48].clone()


def drop_a_layer(model, _):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


def patch_the_class(model, monkeypatch):
    forward = type(model).forward

    def negated(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = output.logits * -3
        return output

    negated.__wrapped__ = forward
    monkeypatch.setattr(type(model), "forward", negated)


CHANGES = {
    "a hook": lambda model, _: mlp(model).register_forward_hook(steer),
    "a pre-hook": lambda model, _: mlp(model).register_forward_pre_hook(lambda _, args: args[0] * 2),
    "a new forward": lambda model, _: setattr(mlp(model), "forward", lambda x: x),
    "a patched class": patch_the_class,
    "new data": lambda model, _: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0)),
    "data of another shape": prune,
    "untied weights": lambda model, _: setattr(model.lm_head, "weight", nn.Parameter(model.lm_head.weight.flip(0))),
    "a setting": lambda model, _: setattr(model.model.norm, "variance_epsilon", 1.0),
    "fewer layers": drop_a_layer,
}


@pytest.mark.parametrize("change", **cases(CHANGES))
def test_a_change_after_the_first_call_takes_effect(change, recorder, device, monkeypatch):
    recorder.functionalize = False
    layers = 2 if change is drop_a_layer else 1
    models = twins("llama", device, num_hidden_layers=layers, tie_word_embeddings=True)
    inputs = prompt(9, device, new=2)
    before, _ = assert_generates_alike(*models, **inputs)
    assert len(recorder.graphs) == 2
    for model in models[: 1 if change is patch_the_class else 2]:
        change(model, monkeypatch)
    after, _ = assert_generates_alike(*models, **inputs)
    assert not torch.allclose(after.logits[0], before.logits[0], rtol=1e-2)


def test_hooks_see_each_step_once_and_compilation_resumes_without_them(recorder, device, caplog):
    recorder.functionalize = False
    ours, plain = twins("llama", device, num_hidden_layers=1)
    inputs, seen = prompt(9, device), [[], []]
    ours.generate(**inputs)
    other = opweld.accelerate(copy.deepcopy(plain))
    with nn.modules.module.register_module_forward_hook(lambda m, args, y: -y if isinstance(m, nn.Linear) else None):
        assert_generates_alike(ours, plain, **inputs)
    handles = [
        mlp(model).register_forward_hook(lambda _, args, output, outputs=outputs: outputs.append(output))
        for model, outputs in zip((other, plain), seen, strict=True)
    ]
    assert_generates_alike(other, plain, **inputs)
    assert_close(*seen)
    handles[0].remove()
    assert_generates_alike(other, plain, **inputs)
    assert other._opweld_generation.spare and len(recorder.graphs) == 2
    assert [notice.partition("since ")[2] for notice in notices(caplog)] == [
        "a hook is registered for all modules",
        "model.layers.0.mlp has a hook",
    ]


def test_transformers_own_hooks_are_compiled(recorder, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    ours(**padded_batch(device=device), output_hidden_states=True)
    assert_generates_alike(ours, plain, **prompt(9, device))
    assert len(recorder.graphs) == 2


@pytest.mark.newest
def test_another_attention_takes_effect(steps, device, caplog):
    ours, plain = twins("llama", device, "int8-group64", **QUANTIZABLE)
    ours.set_attn_implementation("eager")
    assert_generates_alike(ours, plain, **prompt(9, device))
    assert steps and ["not the format" in notice for notice in notices(caplog)] == [True]


@pytest.mark.newest
def test_gradient_checkpointing_in_train_mode(steps, device, caplog):
    """Older releases of transformers then leave the cache aside."""
    models = twins("llama", device)
    assert_generates_alike(*models, **prompt(9, device))
    for model in models:
        model.train().gradient_checkpointing_enable()
    assert_generates_alike(*models, **prompt(9, device))
    assert (len(steps), len(notices(caplog))) in ((4, 1), (8, 0))


ROPES = {
    "dynamic": ("llama", {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "long": (
        "phi3",
        {
            "original_max_position_embeddings": 12,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
        },
    ),
}


@pytest.mark.newest
@pytest.mark.parametrize(("family", "settings"), **cases(ROPES))
def test_rope_that_changes_past_the_trained_length(family, settings, device, request, monkeypatch, caplog):
    """A GPU replays CUDA graphs, whose results the model must be able to keep."""
    monkeypatch.setitem(CONFIGS, "phi3", CONFIGS["llama"])
    taken = request.getfixturevalue("steps" if device == "cpu" else "recordings")
    models = twins(family, device, num_hidden_layers=1, **settings)
    for length, batch in ((10, 2), (13, 1), (5, 2)):
        assert_generates_alike(*models, **prompt(length, device, batch, new=6))
    assert taken and not notices(caplog)


ADAPTERS = {
    "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False),
    "prompt tuning": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix tuning": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_peft_model(adapter, steps, device, caplog):
    plain = peft.get_peft_model(tiny_model("llama", device=device), ADAPTERS[adapter]).eval()
    ours = opweld.accelerate(copy.deepcopy(plain))
    for length in (9, 12):
        assert_generates_alike(ours, plain, **prompt(length, device))
    assert (len(steps), len(notices(caplog))) == ((0, 1) if adapter == "prefix tuning" else (8, 0))


def test_adapters_are_switched_and_merged_between_compiled_calls(recorder, device):
    recorder.functionalize = False
    plain = peft.get_peft_model(tiny_model("llama", device=device, num_hidden_layers=1), ADAPTERS["lora"]).eval()
    ours, inputs = opweld.accelerate(copy.deepcopy(plain)), prompt(9, device, new=2)
    assert_generates_alike(ours, plain, **inputs)
    assert len(recorder.graphs) == 2
    with ours.disable_adapter(), plain.disable_adapter():
        assert_generates_alike(ours, plain, **inputs)
    assert_generates_alike(ours.merge_and_unload(), plain.merge_and_unload(), **inputs)


@pytest.mark.newest
def test_a_peft_model_gets_the_format_that_it_asks_for(steps, device):
    model = peft.get_peft_model(tiny_model("llama", device=device, **QUANTIZABLE), ADAPTERS["lora"]).eval()
    result = opweld.accelerate(model, "int8-group64").generate(**prompt(9, device), **DETAILS)
    assert steps and result.past_key_values.layers[0].keys.dtype == torch.int8


def test_loss_only_under_peft_and_in_prediction(recorder, device, tmp_path):
    plain = peft.get_peft_model(tiny_model("llama", device=device, num_hidden_layers=1), ADAPTERS["lora"])
    ours, batch = opweld.accelerate(copy.deepcopy(plain), loss_only=True), padded_batch(device=device)
    batch["labels"] = batch["input_ids"]
    actual, expected = (model.train()(**batch) for model in (ours, plain))
    assert actual.logits is None and recorder.fused["cross_entropy"] == 1
    assert_close([actual.loss], [expected.loss])

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", report_to=[], disable_tqdm=True)
    rows = [{name: tensor[row].cpu() for name, tensor in batch.items()} for row in range(2)]
    predictions = transformers.Trainer(ours, arguments).predict(rows).predictions
    assert_close([torch.as_tensor(predictions)], [expected.logits.detach().cpu()])


def test_loss_only_notices_a_hook_and_a_call_without_labels(recorder, device, caplog):
    plain = tiny_model("llama", device=device, num_hidden_layers=1).train()
    ours, batch = opweld.accelerate(copy.deepcopy(plain), loss_only=True), padded_batch(device=device)
    ours(**batch, labels=batch["input_ids"])
    for model in (ours, plain):
        mlp(model).register_forward_hook(steer)
    assert_close(*([model(**batch, labels=batch["input_ids"]).loss] for model in (ours, plain)))
    ours(**batch)
    assert ["has a hook" in notices(caplog)[0], "without labels" in notices(caplog)[1]] == [True, True]


@pytest.mark.newest
def test_restore(steps, device, caplog):
    model = tiny_model("llama", device=device, **QUANTIZABLE)
    plain, before = copy.deepcopy(model), set(vars(model))
    for format in ("int8-group64", "fp8"):
        opweld.accelerate(model, format, loss_only=True).generate(**prompt(9, device))
    assert opweld.restore(model) is model and not notices(caplog)
    assert set(vars(model)) - {"_loss_function"} == before and model.config._attn_implementation == "sdpa"
    steps.clear()
    assert_generates_alike(model, plain, **prompt(9, device))
    opweld.restore(model)
    assert not steps and "is not accelerated" in notices(caplog)[0]


@pytest.mark.newest
def test_restore_under_someone_elses_wrapper(steps, device):
    model, batch = opweld.accelerate(tiny_model("llama", device=device), loss_only=True), padded_batch(device=device)
    model.forward = wrapper = torch.autocast(device, enabled=False)(model.forward)
    assert opweld.restore(model).forward is wrapper
    assert model(**batch, labels=batch["input_ids"]).logits is not None


def test_an_accelerated_model_still_compiles_to_one_graph(device):
    model = opweld.accelerate(tiny_model("llama", device=device, num_hidden_layers=1), loss_only=True)
    batch = padded_batch(device=device)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(**batch, labels=batch["input_ids"]).logits is None


@pytest.mark.newest
def test_a_container_of_two_models_is_refused():
    with pytest.raises(ValueError, match="holds 2 models"):
        opweld.accelerate(nn.ModuleList([tiny_model("llama"), tiny_model("gpt2")]))
