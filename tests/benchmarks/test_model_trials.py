import pytest
import torch

from opweld.benchmarks.harness.tasks import Decode, Generate, Train
from opweld.benchmarks.reporting import results
from opweld.cli import main
from opweld.hf.configurations import CONFIGURATIONS
from opweld.hf.models import load_model

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def tiny_configurations(monkeypatch):
    monkeypatch.setitem(CONFIGURATIONS, "decoder", SIZES | {"model_type": "llama"})
    monkeypatch.setitem(CONFIGURATIONS, "encoder", SIZES | {"model_type": "bert", "max_position_embeddings": 20})
    monkeypatch.setenv("OPWELD_POLICY", "always")


@pytest.fixture
def bench(local_workers, tmp_path):
    def run(*arguments):
        path = tmp_path / "models.json"
        status = main(["bench", "models", *arguments, "--device=cpu", "--rounds=2", f"--json={path}"])
        return status, results.load([path]) if path.exists() else None

    return run


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """Inductor's settings for each graph. The graphs run as they are, since generating C++ would take minutes."""
    settings = []

    def record(module, inputs, config_patches, **_):
        settings.append(config_patches)
        return module.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", record)
    yield settings
    torch.compiler.reset()


def test_both_compilers_are_measured_and_checked_against_eager(bench):
    status, (row,) = bench("decoder", "--tokens=8", "--batch=2", "--eager", "--profile")
    ours, inductor, eager = row.measurements
    assert (status, row.name) == (0, "decoder prefill 2x8")
    assert set(row.speedups(ours)) == {"Inductor", "eager"}
    assert all(len(each.samples) == 2 and each.kernels for each in row.measurements)
    assert all(each.compile_seconds > 0 and each.difference < 0.03 for each in (ours, inductor))
    assert ours.fused["attention"] == 1
    assert not inductor.fused
    assert eager.compile_seconds is None


@pytest.mark.slow
def test_quantized_weights_are_one_more_contender(bench):
    status, (row,) = bench("decoder", "--tokens=8", "--weights=int8")
    assert (status, [each.contender for each in row.ours]) == (0, ["opweld", "opweld[int8]"])
    assert row.ours[1].difference < 0.03
    assert bench("decoder", "--weights=int3")[0] != 0


@pytest.mark.parametrize(
    ("task", "mode", "kinds"),
    [("decode", {"triton.cudagraphs": True}, {"linear", "cache"}), ("train", {}, {"norm", "rope"})],
)
def test_variants_add_their_options_to_the_mode_of_the_task(task, mode, kinds, bench, compilations):
    variant = f"--variant=opweld.disable={','.join(kinds)} max_autotune=false"
    status, (row,) = bench(f"decoder:{task}", "--tokens=8", variant)
    assert status == 0
    assert compilations == [mode, mode | {"max_autotune": False}, mode]
    assert all(each.difference < 0.03 for each in row.measurements)
    ours, ablated, _ = (set(each.fused) for each in row.measurements)
    assert ours - ablated == kinds


def test_generation_is_checked_on_its_own_tokens(bench, monkeypatch):
    monkeypatch.setattr(Generate, "new_tokens", 3)
    status, (row,) = bench("decoder:generate", "--tokens=8")
    ours, static = row.measurements
    assert status == 0
    assert ours.fused["cache"] == 2  # in the prefill, and in the decode step
    assert max(ours.difference, static.difference) < 0.03


@pytest.mark.slow
def test_verifying_races_against_our_own_decode_step(bench, compilations):
    status, (row,) = bench("decoder:verify", "--tokens=8")
    verifying, decoding = row.measurements
    assert (status, list(row.speedups(verifying))) == (0, ["opweld's decode step"])
    assert compilations == [{"triton.cudagraphs": True}] * 2
    assert verifying.fused == decoding.fused
    assert max(verifying.difference, decoding.difference) < 0.03


@pytest.mark.slow
def test_default_length_fits_a_table_of_positions(bench):
    status, (row,) = bench("encoder")
    assert (status, row.name) == (0, "encoder prefill 1x16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decoder:infer"], "unknown task 'infer'"),
        (["decoder", "encoder:decode"], "decode needs a causal language model"),
        (["decoder", "--variant=opweld.disable=nrom"], "unknown kind 'nrom'"),
        (["decoder", "--variant=no_such_option=1"], "no_such_option"),
        (["encoder", "--tokens=21"], "the model has 20 positions"),
    ],
)
def test_bad_requests_are_refused_before_anything_runs(arguments, message, bench, capsys):
    assert bench(*arguments) == (2, None)
    assert message in capsys.readouterr().err


def test_decode_moves_on_one_position_a_call_and_never_overruns_its_cache():
    model = load_model("decoder", torch.device("cpu"), torch.float32)
    task = Decode(model, batch=2, tokens=5)
    assert [task.step(model).shape[:2] for _ in range(3)] == [(2, 1)] * 3
    assert task.arguments["past_key_values"].get_seq_length() == 8
    with pytest.raises(ValueError, match="overrun"):
        Decode.added_tokens(Decode.free_positions + 1)


def test_a_loss_without_its_logits_is_fused(bench):
    status, (row,) = bench("decoder:loss", "--tokens=8")
    assert status == 0 and "cross_entropy" in row.ours[0].fused
    assert all(each.difference < 0.03 for each in row.measurements)


def test_training_is_compared_by_its_gradients():
    model = load_model("decoder", torch.device("cpu"), torch.float32)
    task = Train(model, batch=1, tokens=5)
    expected = task.result(task.step(model))
    assert torch.equal(task.result(task.step(model)), expected)
    model.model.norm.weight.register_hook(torch.zeros_like)
    assert not torch.equal(task.result(task.step(model)), expected)
