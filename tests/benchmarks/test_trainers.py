"""The benchmark of TRL's trainers, on a tiny model and without its scheduler."""

import dataclasses

import pytest
import torch

from opweld.benchmarks import trainers
from opweld.benchmarks.harness import hardware, trainer_trials
from tests.models import tiny_model

pytestmark = pytest.mark.no_device


@pytest.mark.parametrize("kind", trainer_trials.RECIPES)
def test_each_round_gives_a_sample(kind, tmp_path, monkeypatch):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr(trainer_trials, "_COMPLETION_TOKENS", 2)
    recipe, device = trainer_trials.RECIPES[kind], torch.device("cpu")
    lengths = dict.fromkeys(recipe.lengths, (2, 6))
    recipe = dataclasses.replace(recipe, model=str(tmp_path), batch=8, steps=1, lengths=lengths)
    ours, plain, *_ = trainer_trials.trials_of(kind, recipe, 2, hardware.describe(device), device)
    with torch.compiler.set_stance("force_eager"):
        for trial in (ours, plain):
            trial.prepare()
            assert len(trial.row.measurements[0].samples) == 2 and min(trial.row.measurements[0].samples) > 0


def test_an_unknown_trainer_is_named(capsys):
    with pytest.raises(SystemExit):
        trainers.main(["PPO"])
    assert "unknown trainer 'PPO'" in capsys.readouterr().err
