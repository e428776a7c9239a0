"""Which models and calls skip their padding, and that all of them give eager's results at the real positions."""

import pytest
import torch
import transformers
from torch import nn

import opweld
from opweld.hf.encoder.attention import Grid
from tests.graph_passes.harness import assert_close
from tests.hf.encoder.support import (
    EMPTY_ROW,
    HOLES,
    LEFT,
    RIGHT,
    ROUTES,
    VOCABULARY,
    assert_alike,
    assert_equal_but_for_padding,
    assert_trains_alike,
    batch,
    encoder,
    pair,
    tokens_in,
)
from tests.hf.support import notices

pytestmark = pytest.mark.newest

FAMILIES = ["albert", "bert", "distilbert", "electra", "esm", "eurobert", "modernbert", "nomic_bert", "roberta"]
HEADS = ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("route", ROUTES)
def test_every_layer_runs_on_the_real_tokens_alone(family, route, device, packed, caplog):
    ours, plain = pair(family, device, options=ROUTES[route])
    assert_alike(ours, plain, batch(RIGHT, device))
    assert packed == [tokens_in(RIGHT)] * 3 and notices(caplog) == []


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
@pytest.mark.parametrize("rows", [LEFT, HOLES, EMPTY_ROW, ("1111100",), ("1",), ("11", "11")])
@pytest.mark.parametrize("route", ROUTES)
def test_padding_may_lie_anywhere(family, rows, route, device, packed, caplog):
    ours, plain = pair(family, device, "ForTokenClassification", ROUTES[route])
    assert_alike(ours, plain, batch(rows, device) | {"output_hidden_states": True})
    assert packed == [tokens_in(rows)] * 3 and notices(caplog) == []


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_token_types_that_a_model_has_no_use_for(family, device, packed):
    inputs = batch(RIGHT, device)
    assert_alike(*pair(family, device), inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])})
    assert len(packed) == 3


def test_a_batch_of_padding_alone_is_zero(device, packed):
    assert_alike(*pair("distilbert", device), batch(("000", "000"), device))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("head", HEADS)
def test_heads(family, head, device, packed):
    assert_alike(*pair(family, device, head), batch(RIGHT, device))
    assert packed == [tokens_in(RIGHT)] * 3


def test_multiple_choice(device, packed):
    inputs = {name: value.view(2, 3, -1) for name, value in batch(RIGHT * 2, device).items()}
    assert_alike(*pair("bert", device, "ForMultipleChoice"), inputs | {"output_hidden_states": True})
    assert packed == [2 * tokens_in(RIGHT)] * 3


@pytest.mark.parametrize(("family", "head"), [("bert", ""), ("modernbert", "ForSequenceClassification")])
def test_a_first_position_that_is_pooled_is_computed_though_padded(family, head, device, packed, caplog):
    inputs = batch(LEFT, device)
    assert_alike(*pair(family, device, head, ROUTES["varlen"]), inputs)
    assert packed == [tokens_in(LEFT) + 2] * 3
    assert_alike(*pair(family, device, head, attention="eager"), inputs)
    assert len(packed) == 3 and "reads padded positions" in notices(caplog)[0]


def test_a_pooled_output_as_wide_as_the_batch_is_long_keeps_its_values(device, packed):
    ours, plain = pair("bert", device, "ForSequenceClassification", num_labels=len(RIGHT[0]))
    inputs = batch(RIGHT, device)
    assert_close([ours(**inputs).logits], [plain(**inputs).logits])
    assert packed


@torch.no_grad()
def test_other_ways_to_call(device, packed, caplog):
    ours, plain = pair("bert", device)
    tokens, mask = batch(RIGHT, device).values()
    embeddings = torch.randn(*tokens.shape, 64, device=device)
    for args, kwargs in [
        ((tokens, mask, tokens % 2), {}),
        ((tokens, mask.bool()), {"position_ids": tokens % 9}),
        ((tokens, mask.float()), {"return_dict": False, "output_hidden_states": True}),
        ((), {"inputs_embeds": embeddings, "attention_mask": mask}),
    ]:
        assert_equal_but_for_padding(ours(*args, **kwargs), plain(*args, **kwargs), mask)
    assert_equal_but_for_padding(ours(tokens), plain(tokens), torch.ones_like(mask))
    assert packed == [tokens_in(RIGHT)] * 12 + [tokens.numel()] * 3 and notices(caplog) == []
    ours.config.return_dict = plain.config.return_dict = False
    assert_equal_but_for_padding(ours(tokens, mask), plain(tokens, mask), mask)
    assert len(packed) == 18


def test_hidden_states_are_recorded_once_in_each_call(device, packed):
    ours, plain = pair("albert", device)
    for wanted in (True, False, True, True):
        assert_alike(ours, plain, batch(RIGHT, device) | {"output_hidden_states": wanted})
    assert len(packed) == 12


def test_bad_arguments_raise_the_models_own_errors(device, packed):
    ours, inputs = pair("bert", device)[0], batch(RIGHT, device)
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        ours(attention_mask=inputs["attention_mask"])
    with pytest.raises(TypeError, match="multiple values"):
        ours(inputs["input_ids"], **inputs)


@torch.no_grad()
def test_a_mask_for_each_pair_of_tokens_is_left_to_the_model(device, packed, caplog):
    ours, plain = pair("bert", device)
    tokens = batch(RIGHT, device)["input_ids"]
    mask = torch.ones(3, 1, 12, 12, dtype=torch.bool, device=device).tril()
    assert_close([ours(tokens, mask)[0]], [plain(tokens, mask)[0]])
    assert packed == [] and "one entry for each token" in notices(caplog)[0]


def test_attention_weights_come_from_the_model(device, packed, caplog):
    ours, plain = pair("bert", device, attention="eager")
    assert_alike(ours, plain, batch(RIGHT, device) | {"output_attentions": True})
    assert packed == [] and "output_attentions=True" in notices(caplog)[0]


@pytest.mark.parametrize("family", ["mpnet", "deberta-v2", "convbert"])
def test_a_model_with_attention_of_its_own_says_once_that_it_does_not_skip(family, device, packed, caplog):
    ours, plain = pair(family, device)
    for rows in (RIGHT, HOLES):
        assert_alike(ours, plain, batch(rows, device))
    (notice,) = notices(caplog)
    assert packed == [] and "compiled but does not skip its padding" in notice


class Leaky(nn.Module):
    """Mixes in a little of the token before, or of the position: less than bfloat16's rounding."""

    def __init__(self, inner, leak):
        super().__init__()
        self.inner, self.leak = inner, leak

    def forward(self, x):
        positions = torch.arange(x.shape[1], device=x.device)[:, None].to(x.dtype)
        return self.inner(x + 1e-3 * (x.roll(1, 1) if self.leak == "token" else positions.sin()))


@pytest.mark.parametrize("leak", ["token", "position"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_starts_to_mix_tokens_is_found_out(leak, dtype, device, packed, caplog):
    ours, plain = pair("bert", device, dtype=dtype)
    assert_alike(ours, plain, batch(RIGHT, device))
    for model in (ours, plain):
        model.encoder.layer[1].intermediate = Leaky(model.encoder.layer[1].intermediate, leak)
    assert_alike(ours, plain, batch(RIGHT, device))
    assert len(packed) == 3 and "mixes tokens" in notices(caplog)[0]


def test_a_convolution_that_has_no_effect_yet_is_found_out(device, packed, caplog):
    ours, plain = pair("bert", device)
    ours.encoder.layer[0].adapter = nn.Conv1d(64, 64, 3, device=device)
    assert_alike(ours, plain, batch(RIGHT, device))
    assert packed == [] and "encoder.layer.0.adapter is a Conv1d" in notices(caplog)[0]


def test_a_head_that_averages_the_padding_too_is_found_out(device, packed, caplog):
    class Mean(nn.Module):
        def forward(self, states):
            return states.mean(1)

    ours, plain = pair("bert", device, "ForSequenceClassification")
    ours.bert.pooler = plain.bert.pooler = Mean()
    assert_alike(ours, plain, batch(RIGHT, device))
    assert packed == [] and "its logits would change" in notices(caplog)[0]


def test_a_mask_that_differs_only_for_distant_tokens_is_found_out(device, packed, caplog, monkeypatch):
    modeling = transformers.models.bert.modeling_bert

    def nearby(make=modeling.create_bidirectional_mask, **arguments):
        return make(**arguments, and_mask_function=lambda batch, head, query, key: (query - key).abs() < 20)

    monkeypatch.setattr(modeling, "create_bidirectional_mask", nearby)
    assert_alike(*pair("bert", device), batch(("1" * 30, "1" * 25 + "0" * 5), device))
    assert packed == [] and "neither full nor a window" in notices(caplog)[0]


def labels_for(head, inputs):
    if head == "ForSequenceClassification":
        return {"labels": inputs["input_ids"][:, 0] % 2}
    labels = inputs["input_ids"] % (VOCABULARY if head == "ForMaskedLM" else 2)
    return {"labels": labels.where(inputs["attention_mask"].bool(), -100)}


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"])
@pytest.mark.parametrize(("family", "route"), [("bert", "grid"), ("modernbert", "varlen")])
def test_loss_and_gradients(family, route, head, device, packed):
    inputs = batch(RIGHT, device)
    assert_trains_alike(*pair(family, device, head, ROUTES[route]), inputs | labels_for(head, inputs))
    assert packed == [tokens_in(RIGHT)] * 3


def test_padded_positions_that_have_labels_are_computed(device, packed):
    inputs = batch(RIGHT, device)
    labels = labels_for("ForMaskedLM", inputs)["labels"]
    labels[1, -2:] = 5
    assert_trains_alike(*pair("bert", device, "ForMaskedLM"), inputs | {"labels": labels})
    assert packed == [tokens_in(RIGHT) + 2] * 3


def test_a_loss_over_all_positions_does_not_skip_any(device, packed, caplog):
    answers = dict.fromkeys(("start_positions", "end_positions"), torch.tensor([3, 0, 2], device=device))
    assert_trains_alike(*pair("bert", device, "ForQuestionAnswering"), batch(RIGHT, device) | answers)
    assert packed == [] and "may read padded positions" in notices(caplog)[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_the_packed_layers_again(reentrant, device, packed, monkeypatch):
    attended, attend = [], Grid.attend
    monkeypatch.setattr(Grid, "attend", lambda grid, q, *rest: attended.append(q.shape[1]) or attend(grid, q, *rest))
    ours, plain = pair("modernbert", device, "ForMaskedLM")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = batch(RIGHT, device)
    assert_trains_alike(ours, plain, inputs | labels_for("ForMaskedLM", inputs))
    assert attended.count(tokens_in(RIGHT)) == 6


@pytest.mark.parametrize("route", ROUTES)
def test_attention_drops_out_in_train_mode_alone(route, device, packed):
    ours, plain = pair("bert", device, options=ROUTES[route], attention_probs_dropout_prob=0.5)
    inputs, results = batch(RIGHT, device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(ours.train()(**inputs)[0])
    assert torch.equal(results[0], results[1]) and not torch.allclose(results[0], results[2], atol=0.01)
    assert_alike(ours.eval(), plain, inputs)
    assert len(packed) == 12


@pytest.mark.parametrize("route", ROUTES)
def test_autocast(route, device, packed):
    ours, plain = pair("modernbert", device, "ForMaskedLM", ROUTES[route])
    with torch.autocast(device, torch.bfloat16):
        assert_alike(ours, plain, batch(RIGHT, device), torch.bfloat16)
    assert len(packed) == 3


def test_packed_weights(device, packed):
    plain = opweld.quantize(
        encoder("bert", device, dtype=torch.bfloat16, hidden_size=128, intermediate_size=128), "int8"
    )
    inputs = batch(RIGHT, device)
    with torch.no_grad():
        expected = plain(**inputs)
        assert_equal_but_for_padding(opweld.accelerate(plain)(**inputs), expected, inputs["attention_mask"])
    assert len(packed) == 3
