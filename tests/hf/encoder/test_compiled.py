"""What an accelerated encoder compiles, and how often."""

import pytest
import torch

import opweld
from opweld.hf import encoder as stand_in
from tests.graph_passes.harness import assert_close
from tests.hf.encoder.support import HOLES, RIGHT, ROUTES, assert_alike, assert_trains_alike, batch, encoder, pair
from tests.hf.support import notices

pytestmark = pytest.mark.once


def rows_of(*lengths):
    return [("1" * length).ljust(max(lengths), "0") for length in lengths]


# The first has a single row, and as many tokens as the model is wide.
BATCHES = [rows_of(64), RIGHT, rows_of(2), rows_of(1), rows_of(1, 1), rows_of(33, 17, 5, 33, 2), rows_of(16, 16)]


@pytest.mark.newest
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("family", "kinds_of_layer"), [("bert", 1), ("modernbert", 2)])
def test_each_kind_of_layer_compiles_once_for_all_batches(family, kinds_of_layer, route, device, recorder):
    ours, plain = pair(family, device, options=ROUTES[route])
    for rows in BATCHES:
        assert_alike(ours, plain, batch(rows, device))
    assert len(recorder.graphs) == kinds_of_layer
    assert len(recorder.calls("varlen_attention")) == kinds_of_layer * (route == "varlen")


def test_a_large_batch_does_not_run_what_was_chosen_for_a_small_one(device, recorder, monkeypatch):
    monkeypatch.setattr(stand_in, "_LARGE", 64 * 40)
    ours, plain = pair("bert", device, options=ROUTES["varlen"])
    for rows in BATCHES:
        assert_alike(ours, plain, batch(rows, device))
    assert len(recorder.graphs) == 2


@pytest.mark.newest
def test_changes_take_effect_in_compiled_layers(device, recorder):
    ours, plain = pair("bert", device)
    inputs = batch(RIGHT, device)
    assert_alike(ours, plain, inputs | {"output_hidden_states": True})
    assert len(recorder.graphs) == 1
    for model in (ours, plain):
        model.encoder.layer[0].output.dense.weight.data = model.encoder.layer[0].output.dense.weight.data.flip(0)
        model.encoder.layer[1].attention.self.scaling = 1.0
        model.encoder.layer[2].intermediate.intermediate_act_fn = torch.nn.Tanh()
    assert_alike(ours, plain, inputs)


@pytest.mark.newest
def test_training_with_checkpoints_compiles_once(device, recorder):
    ours, plain = pair("bert", device, "ForSequenceClassification", ROUTES["varlen"])
    ours.gradient_checkpointing_enable()
    for rows in (RIGHT, rows_of(5, 9)):
        inputs = batch(rows, device)
        assert_trains_alike(ours, plain, inputs | {"labels": inputs["input_ids"][:, 0] % 2})
    assert len(recorder.graphs) == 1


@pytest.mark.newest
def test_a_model_that_cannot_skip_is_compiled_whole(device, recorder):
    ours, plain = pair("mpnet", device, num_hidden_layers=1)
    for rows in (RIGHT, HOLES):
        assert_alike(ours, plain, batch(rows, device))
    assert recorder.fused["norm"] == 3


@torch.no_grad()
def test_only_accelerate_zeroes_the_padding(device, recorder):
    ours, plain = pair("bert", device, num_hidden_layers=1)
    inputs = batch(RIGHT, device)
    assert_close([torch.compile(plain, backend=recorder)(**inputs)[0]], [plain(**inputs)[0]])
    assert_alike(torch.compile(ours, backend=recorder, fullgraph=True), plain, inputs)


@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_backend_under_its_default_policy(family, dtype, device, caplog):
    ours, plain = pair(family, device, dtype=dtype, hidden_size=128, num_attention_heads=2)
    assert_alike(ours, plain, batch(RIGHT, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (*BATCHES, rows_of(300, 7, 129), *[HOLES] * (family == "bert")):
            assert_alike(ours, plain, batch(rows, device))
    assert notices(caplog) == []


@pytest.mark.gpu
def test_bert_base_at_the_benchmarks_size(device, caplog):
    """Large enough for every rewrite, and judged against float32 by eager's own error."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 2}
    exact = encoder("bert", device, dtype=torch.bfloat16, **sizes).float()
    inputs = batch(rows_of(512, *torch.randint(8, 512, (63,)).tolist()), device)
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        expected = exact(**inputs)[0][real]
        eagers = exact.bfloat16()(**inputs)[0][real]
        ours = opweld.accelerate(exact)(**inputs)[0]
    assert (ours[real] - expected).norm() <= 1.25 * (eagers - expected).norm()
    assert not ours[~real].any() and notices(caplog) == []
