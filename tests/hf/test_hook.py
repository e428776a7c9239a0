"""What opweld adds to transformers as that is imported may fail, and then the user's import and model still work."""

import importlib
import sys

import pytest
import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import opweld
from opweld.custom_ops.runtime import features
from opweld.hf import hook
from opweld.hf.deepseek_v4 import obstacles, trial
from opweld.hf.patches import stand_ins
from tests.graph_passes.harness import Recorder
from tests.models import padded_batch, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.no_device]


@pytest.fixture(autouse=True)
def own_features(monkeypatch):
    monkeypatch.setattr(features, "FEATURES", {})


def test_an_import_survives_a_stand_in_that_fails(monkeypatch, caplog):
    name = "transformers.models.ctrl.modeling_ctrl"
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(stand_ins, "stand_in", lambda module: module.renamed)
    assert importlib.import_module(name).CTRLModel
    (line,) = [record.getMessage() for record in caplog.records if record.name == "opweld"]
    assert "modeling_ctrl" in line and "renamed" in line
    assert list(opweld.explain(torch.neg, torch.ones(1)).turned_off) == ["the stand-ins for modeling_ctrl"]


def test_one_interface_that_has_moved_leaves_the_other(monkeypatch):
    assert transformers.modeling_utils
    monkeypatch.delitem(sys.modules, "opweld.hf.interfaces.attention")
    monkeypatch.delattr("transformers.masking_utils.sdpa_mask")
    hook._register("transformers.modeling_utils")
    ((name, reason),) = features.turned_off().items()
    assert name == 'attn_implementation="opweld"' and "sdpa_mask" in reason


@pytest.mark.parametrize("change", ["an attribute", "a setting"])
def test_deepseek_v4_of_another_shape_runs_its_own_code(change, monkeypatch):
    model, call = tiny_model("deepseek_v4", num_hidden_layers=1, hc_sinkhorn_iters=1), padded_batch(1, 5, "cpu")
    monkeypatch.setattr(modeling_deepseek_v4, change, lambda: None, raising=False)  # Other code has a new trial.
    if change == "an attribute":
        for name in ("in_model", "in_hyper_connection"):
            monkeypatch.setattr(obstacles, name, lambda module, *_: module.renamed)
    else:
        monkeypatch.setitem(trial._CONFIG, "compress_rates", {})
    recorder = Recorder(functionalize=False)
    with torch.no_grad():
        compiled = torch.compile(model, backend=recorder, fullgraph=True)
        torch.testing.assert_close(compiled(**call, use_cache=False).logits, model(**call, use_cache=False).logits)
    assert any("does not compute what the ops do" in reason for reason in recorder.reasons)
    torch.compiler.reset()
