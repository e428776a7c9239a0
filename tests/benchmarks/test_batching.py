import re

import pytest
import torch

from opweld.benchmarks import batching
from opweld.benchmarks.harness import hardware, load_trials, loads
from opweld.benchmarks.harness.loads import Load
from opweld.benchmarks.reporting import results
from opweld.hf.configurations import CONFIGURATIONS
from tests.models import CONFIGS

SMALL = {
    "mixed": Load(((5, 3), (9, 7), (2, 4))),
    "shared": Load(((20, 2),) * 2, samples=2),
    "sampling": Load(((4, 3),), repeats=2),
}


@pytest.fixture
def run(local_workers, device, monkeypatch, tmp_path):
    """On a tiny model, uncompiled. Gives the exit status, and each row's measurements by contender."""
    monkeypatch.setitem(CONFIGURATIONS, "tiny", CONFIGS["llama"] | {"model_type": "llama", "num_hidden_layers": 1})
    for kind, load in SMALL.items():
        monkeypatch.setitem(loads.KINDS, kind, (load, loads.KINDS[kind][1], ("tiny",)))
    monkeypatch.setattr(load_trials, "PADDED_BATCH", 2)
    monkeypatch.setattr(hardware, "describe", lambda device: results.Machine(device.type, {}, 1.0))
    managers, started = [], load_trials._started
    monkeypatch.setattr(load_trials, "_started", lambda *given: managers.append(started(*given)) or managers[-1])

    def run(*options):
        status = batching.main([*options, f"--device={device}", f"--json={tmp_path / 'run.json'}", "--rounds=2"])
        rows = results.load([tmp_path / "run.json"])
        return status, {row.name: {each.contender: each for each in row.measurements} for row in rows}

    with torch.compiler.set_stance("force_eager"):
        yield run
        for manager in managers:
            manager.destroy()


@pytest.mark.newest
def test_every_contender_makes_the_tokens_of_its_load(run, capsys):
    status, rows = run(*SMALL, "--limit=1000")
    assert status == 0
    for kind in SMALL:
        outcomes = {name: each.failure or len(each.samples) for name, each in rows[f"tiny:{kind}"].items()}
        assert outcomes == {entrant.name: 2 for entrant in loads.KINDS[kind][1]}
    assert re.search(r"\| tiny:mixed +\| engine +\| [\d,.]+ +\| [\d,]+ +\| 1\.00x ", capsys.readouterr().out)


def test_a_slow_baseline_is_cut_off_and_says_so_even_if_the_row_must_be_split(run, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 1)
    status, rows = run("tiny:mixed", "--limit=1e-9")
    engine, *baselines = rows["tiny:mixed"].values()
    assert status == 0 and len(engine.samples) == 1
    assert [each.not_run for each in baselines] == ["cut off after 1e-09 s"] * 2
    assert capsys.readouterr().out.count("cut off") == 2


def test_an_answer_that_ends_early_is_a_failure(run, monkeypatch):
    monkeypatch.setattr(load_trials, "_continuously", lambda manager: lambda requests, deadline: 13)
    status, rows = run("mixed", "--without=generate", "--without=transformers")
    assert status == 1
    assert [each.failure for each in rows["tiny:mixed"].values()] == ["RuntimeError: it made 13 tokens, and not 14"]


def test_the_mixed_load_is_the_documented_one_and_each_draw_is_new():
    load = loads.select("llama-1b:mixed")[0].load
    first, second = load.draw(1000, 1), load.draw(1000, 2)
    assert (len(first), sum(len(prompt) for prompt, _ in first), load.tokens_out) == (128, 70_314, 39_122)
    assert not {tuple(prompt[:8]) for prompt, _ in first} & {tuple(prompt[:8]) for prompt, _ in second}


@pytest.mark.parametrize(("row", "message"), [("llama-1b", "is not KIND or MODEL:KIND"), ("bert-base:mixed", "causal")])
def test_a_bad_row_is_refused(run, row, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(row)
    assert message in capsys.readouterr().err
