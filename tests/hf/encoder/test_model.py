"""An accelerated encoder is still the user's model: it can be changed, hooked, copied, saved and restored."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch import nn

import opweld
from tests.graph_passes.harness import assert_close
from tests.hf.encoder.support import HOLES, RIGHT, assert_alike, assert_trains_alike, batch, encoder, pair, tokens_in
from tests.hf.support import notices

pytestmark = pytest.mark.newest


def test_a_hook_sees_the_padded_batch_once_and_takes_effect(device, packed, caplog):
    ours, plain = pair("bert", device)
    inputs, shapes = batch(RIGHT, device), []
    assert_alike(ours, plain, inputs)

    def double(module, args, output):
        shapes.append(output.shape)
        return 2 * output

    handles = [model.encoder.layer[1].intermediate.register_forward_hook(double) for model in (ours, plain)]
    assert_alike(ours, plain, inputs)
    assert shapes == [(3, 12, 96)] * 2 and len(packed) == 3
    assert "encoder.layer.1.intermediate has a hook" in notices(caplog)[0]
    for handle in handles:
        handle.remove()
    assert_alike(ours, plain, inputs)
    assert len(packed) == 6


def test_a_hook_on_the_model_itself_sees_no_probe(device, packed):
    ours, outputs = pair("bert", device)[0], []
    ours.register_forward_hook(lambda module, args, output: outputs.append(output))
    output = ours(**batch(RIGHT, device))
    assert len(outputs) == 1 and outputs[0] is output and len(packed) == 3


def test_a_replaced_forward_takes_effect(device, packed, caplog):
    ours, plain = pair("bert", device)
    for model in (ours, plain):
        model.encoder.layer[0].forward = lambda hidden, *args, **kwargs: hidden.flip(1)
    assert_alike(ours, plain, batch(RIGHT, device))
    assert "the forward of encoder.layer.0 is replaced" in notices(caplog)[0]


def test_fewer_layers_take_effect(device, packed):
    ours, plain = pair("eurobert", device)
    assert_alike(ours, plain, batch(RIGHT, device))
    ours.config.num_hidden_layers = plain.config.num_hidden_layers = 2
    assert_alike(ours, plain, batch(RIGHT, device))
    del ours.layers[0], plain.layers[0], ours.layers[0], plain.layers[0]
    assert_alike(ours, plain, batch(RIGHT, device))
    assert len(packed) == 3 + 2 + 1


@pytest.mark.parametrize("accelerated", ["before", "after"])
def test_lora(accelerated, device, packed, caplog):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))

    model = encoder("bert", device, "ForSequenceClassification")
    plain = adapted(copy.deepcopy(model))
    ours = adapted(opweld.accelerate(model)) if accelerated == "before" else opweld.accelerate(adapted(model))
    inputs = batch(RIGHT, device)
    assert_trains_alike(ours, plain, inputs | {"labels": torch.tensor([0, 1, 1], device=device)})
    with ours.disable_adapter(), plain.disable_adapter():
        assert_alike(ours, plain, inputs)
    assert_alike(ours.merge_and_unload(), plain.merge_and_unload(), inputs)
    assert packed == [tokens_in(RIGHT)] * 9 and notices(caplog) == []


def test_trainer(device, packed, tmp_path, caplog):
    inputs = batch(RIGHT, "cpu")
    rows = [{name: value[row] for name, value in inputs.items()} | {"labels": row % 2} for row in range(3)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, save_strategy="no", learning_rate=1e-3)
    models = pair("bert", device, "ForSequenceClassification")
    ours, plain = (transformers.Trainer(model, arguments, train_dataset=rows).train() for model in models)
    assert ours.training_loss == pytest.approx(plain.training_loss, rel=1e-4)
    assert packed == [tokens_in(RIGHT)] * 6 and notices(caplog) == []


def test_threads_keep_their_own_batches(device, packed):
    ours, plain = pair("modernbert", device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: assert_alike(ours, plain, batch(rows, device)), [RIGHT, HOLES] * 6))
    assert len(packed) == 36


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate, device, packed):
    ours, plain = pair("bert", device)
    assert_alike(ours, plain, batch(RIGHT, device))
    other = duplicate(ours)
    nn.init.zeros_(opweld.restore(ours).embeddings.word_embeddings.weight)
    assert_alike(other, plain, batch(RIGHT, device))
    assert len(packed) == 6 and "forward" not in vars(opweld.restore(other))


def test_what_is_saved_or_restored_keeps_no_trace(device, packed, tmp_path):
    model, inputs = encoder("bert", device), batch(RIGHT, device)
    expected = model(**inputs)[0]

    def state():
        return [dict(vars(each)) for each in (model.config, *model.modules())]

    before = state()
    opweld.accelerate(opweld.accelerate(model))(**inputs)
    model.save_pretrained(tmp_path)
    assert len(packed) == 3 and "opweld" not in (tmp_path / "config.json").read_text()
    assert_close([transformers.AutoModel.from_pretrained(tmp_path).to(device)(**inputs)[0]], [expected])
    opweld.restore(model)
    assert state()[1:] == before[1:] and model.config._attn_implementation == "sdpa"
    assert torch.equal(model(**inputs)[0], expected)


def test_accelerating_a_head_takes_over_from_its_encoder(device, packed, caplog):
    plain = encoder("bert", device, "ForSequenceClassification")
    ours = copy.deepcopy(plain)
    opweld.accelerate(ours.bert)
    assert_alike(opweld.accelerate(ours), plain, batch(RIGHT, device))
    assert len(packed) == 3 and notices(caplog) == []


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"cache": "fp8"}, "has no KV cache"),
        ({}, {"loss_only": True}, "loss_only=True is for decoders"),
        ({}, {"options": {"opweld.policy": "never"}}, "opweld.policy must be"),
        ({"is_decoder": True}, {}, "nor a text encoder"),
    ],
)
def test_a_refused_encoder_is_left_as_it_was(settings, arguments, message):
    model = encoder("bert", "cpu", **settings)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        opweld.accelerate(model, **arguments)
    assert vars(model) == before


def test_a_wrapper_that_may_read_the_padding_is_refused():
    with pytest.raises(ValueError, match="has a Conv1d, which may read the padded positions"):
        opweld.accelerate(nn.Sequential(encoder("bert", "cpu"), nn.Conv1d(64, 64, 3)))
