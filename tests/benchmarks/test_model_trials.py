import contextlib
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import hub_kernels

from opweld.benchmarks import first_generate
from opweld.benchmarks.accuracy import tiny_vision_language
from opweld.benchmarks.harness import contenders, model_trials, networks
from opweld.benchmarks.harness.inductor_internals import tuning_within
from opweld.benchmarks.harness.model_trials import Request, model_races
from opweld.benchmarks.harness.tasks import TASKS, Decode, Encode, Generate, PackedLora, Train
from opweld.benchmarks.harness.workloads import DEFAULT_WORKLOADS
from opweld.benchmarks.reporting import results
from opweld.cli import main
from opweld.hf.configurations import (
    CONFIGURATIONS,
    DIFFUSION_CONFIGURATIONS,
    SPEECH_CONFIGURATIONS,
    VISION_CONFIGURATIONS,
    VISION_LANGUAGE_CONFIGURATIONS,
)
from opweld.hf.models import load_model

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
WINDOWED = {"model_type": "qwen3", "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
WINDOWED |= {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def tiny_configurations(monkeypatch):
    monkeypatch.setitem(CONFIGURATIONS, "decoder", SIZES | {"model_type": "llama"})
    monkeypatch.setitem(CONFIGURATIONS, "encoder", SIZES | {"model_type": "bert", "max_position_embeddings": 20})
    monkeypatch.setitem(CONFIGURATIONS, "windowed", SIZES | WINDOWED)
    monkeypatch.setitem(VISION_CONFIGURATIONS, "vision", SIZES | {"model_type": "vit", "image_size": 32})
    for name, sizes in (("flux-6L", {"num_single_layers": 1}), ("wan-3L", {"ffn_dim": 32})):
        sizes |= {"num_layers": 1, "num_attention_heads": 1}
        monkeypatch.setitem(DIFFUSION_CONFIGURATIONS, name, (DIFFUSION_CONFIGURATIONS[name][0], sizes))
    monkeypatch.setattr(TASKS["denoise"], "text_tokens", 4)
    monkeypatch.setenv("OPWELD_POLICY", "always")
    # Where they are installed, they would run on the CPU here, and patch this process.
    for package in ("liger_kernel", "torchao", "fla"):
        monkeypatch.setitem(sys.modules, package, None)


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


def line_ups(*selectors, **request):
    races = model_races(selectors, Request(rounds=1, **request), results.Machine("CPU", {}, 1.0), CPU)
    return {race[0].row.name: [trial.contender.name for trial in race] for race in races}


def assert_all_agree_with_eager(row):
    checked = [each for each in row.measurements if each.contender != "eager" and not each.not_run]
    assert len(checked) > 1 and all(each.difference < 0.03 for each in checked)


def test_every_baseline_is_measured_and_checked_against_eager(bench):
    status, (row,) = bench("decoder", "--tokens=8", "--batch=2", "--eager", "--profile")
    ours, inductor, _, liger, eager = row.measurements
    assert (status, row.name, row.group) == (0, "decoder prefill 2x8", "Prefill")
    assert set(row.speedups(ours)) == {"Inductor", "Inductor, no mask", "eager"}
    assert liger.not_run == "it needs the package liger-kernel"
    assert all(len(each.samples) == 2 and each.kernels for each in row.measurements if each is not liger)
    assert all(each.compile_seconds > 0 for each in (ours, inductor))
    assert_all_agree_with_eager(row)
    assert ours.fused["attention"] == 1
    assert not inductor.fused
    assert eager.compile_seconds is None


@pytest.mark.newest
@pytest.mark.parametrize(
    ("selector", "baselines"),
    [
        ("decoder:decode", ["Inductor, tuned"]),
        ("decoder:train", ["Inductor, no mask", "Liger"]),
        ("decoder:lora-packed", ["FlexAttention", "Liger"]),
        ("decoder:prefill-fp8", ["Inductor, no mask", "torchao FP8", "Liger"]),
        ("windowed", ["Inductor, no mask", "FlexAttention", "Liger"]),
        ("encoder:encode", []),
        ("gpt-oss-20b-4L:prefill", ["FlexAttention", "Liger"]),
        ("gpt-oss-20b-4L:decode", ["Inductor, tuned", "Inductor's kernels alone"]),
        ("qwen3.5-9b-4L:prefill", ["Inductor, no mask", "Inductor with FLA, no mask", "eager with FLA", "Liger"]),
        ("deepseek-v3.2-2L-16E", ["Liger"]),
    ],
)
def test_a_model_meets_every_baseline_that_can_apply(selector, baselines):
    (names,) = line_ups(selector, all_baselines=True).values()
    assert [name for name in names if not name.startswith("opweld")] == ["Inductor", *baselines, "eager"]


def test_each_default_row_has_a_selector_and_only_baselines_that_apply():
    default, full = line_ups(), line_ups(all_baselines=True)
    assert len(default) == len(DEFAULT_WORKLOADS)
    assert line_ups(*(name.replace(" ", ":") for name in default)) == default
    assert all(set(default[name]) <= set(full[name]) for name in default)


def test_a_transcription_is_checked_against_eager(bench, monkeypatch):
    sizes = {"d_model": 40, "max_source_positions": 8, "encoder_layers": 1, "decoder_layers": 1}
    monkeypatch.setitem(SPEECH_CONFIGURATIONS, "speech", SPEECH_CONFIGURATIONS["whisper-turbo"] | sizes)
    monkeypatch.setattr(TASKS["transcribe"], "new_tokens", 3)
    status, (row,) = bench("speech:transcribe")
    assert status == 0 and row.measurements[0].fused["attention"] == 5
    assert_all_agree_with_eager(row)


def test_a_default_row_at_another_size_races_every_baseline():
    assert line_ups("llama-1b:decode:1x1024") == {"llama-1b decode": ["opweld", "Inductor, tuned"]}
    everyone = ["opweld", "Inductor", "Inductor, tuned", "eager"]
    assert line_ups("llama-1b:decode", batch=8) == {"llama-1b decode 8x1024": everyone}
    assert list(line_ups("granite4-h-4L")) == ["granite4-h-4L prefill 1x2048"]


@pytest.mark.newest
@pytest.mark.parametrize(("name", "masked"), [("decoder", [False]), ("windowed", [False, True]), ("vision", [False])])
def test_no_mask_drops_only_the_masks_that_say_nothing(name, masked):
    task = TASKS["images" if name == "vision" else "prefill"](networks.load(name, CPU), 2, 8)
    expected, nodes = task.step(task.forward), []
    contenders.NO_MASK.patch(task.model)
    actual = task.step(torch.compile(task.forward, backend=lambda graph, _: nodes.extend(graph.graph.nodes) or graph))
    calls = [node.kwargs for node in nodes if node.target is F.scaled_dot_product_attention]
    assert [call["attn_mask"] is not None for call in calls] == masked
    assert (calls[0]["is_causal"], "enable_gqa" in calls[0]) == (name != "vision", name == "windowed")
    torch.testing.assert_close(actual, expected)


def test_a_baseline_that_changes_the_result_shows_it(bench, monkeypatch):
    broken = contenders.Contender("eager", None, patch=lambda model: model.model.norm.weight.data.neg_())
    monkeypatch.setattr(contenders, "baselines_for", lambda *_: [broken])
    _, (row,) = bench("decoder:prefill:1x8")
    assert row.measurements[1].difference == pytest.approx(2)


@pytest.mark.newest
def test_inductor_times_its_candidates_within_the_block(monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    events = []

    @contextlib.contextmanager
    def block():
        events.append("alone")
        yield
        events.append("shared")

    monkeypatch.setitem(vars(benchmarker), "benchmark_gpu", lambda *_, **__: events.append("timed"))
    with tuning_within(block):
        benchmarker.benchmark(print, device="cuda")
    benchmarker.benchmark(print, device="cuda")
    assert events == ["alone", "timed", "shared", "timed"]


def test_kernels_alone_are_the_sum_of_a_profile_without_cuda_graphs(bench, compilations, monkeypatch):
    monkeypatch.setattr(contenders, "baselines_for", lambda *_: [contenders.KERNELS_ALONE])
    monkeypatch.setattr(model_trials, "profile_kernels", lambda *_: [results.Kernel("gemm", 3.0, 1)] * 2)
    _, (row,) = bench("decoder:decode:1x8")
    assert row.measurements[1].samples == [6.0, 6.0]
    assert compilations[-1] == {"triton.cudagraphs": False}


@pytest.mark.parametrize(
    "selector",
    ["decoder:lora-autocast:1x8", "vision:images:2x5", "flux-6L:denoise:1x6", "wan-3L:denoise:1x12"],
)
def test_other_kinds_of_work_agree_with_eager(selector, bench):
    status, (row,) = bench(selector)
    assert status == 0 and row.ours[0].fused["attention"]
    assert_all_agree_with_eager(row)


@pytest.mark.slow
def test_the_first_token_after_images_agrees_with_eager(bench, monkeypatch):
    tiny = tiny_vision_language.MODELS["qwen3_vl"] | {"model_type": "qwen3_vl"}
    monkeypatch.setitem(VISION_LANGUAGE_CONFIGURATIONS, "vision-language", tiny)
    status, (row,) = bench("vision-language:first-token:2x6")
    assert [each.contender for each in row.measurements] == ["opweld", "Inductor", "Inductor, no mask", "eager"]
    assert status == 0 and row.ours[0].fused["attention"] == 3
    assert_all_agree_with_eager(row)


def test_fp8_rounds_our_weights_and_says_that_torchao_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    (race,) = model_races(["llama-8b-8L:prefill-fp8"], Request(1), results.Machine("CPU", {}, 1.0), CPU)
    assert [(each.contender.weights, each.contender.activations) for each in race] == [("fp8", "fp8"), (None, "16-bit")]
    assert race[1].row.measurements[0].not_run == "it needs the package torchao"


def test_a_workload_whose_package_is_missing_is_reported(bench, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    status, (row,) = bench("wan-3L")
    assert (status, row.name) == (0, "wan-3L denoise 1x32760")
    assert "opweld was not run: it needs the package diffusers" in capsys.readouterr().out


def test_an_encoder_is_half_padding_and_only_its_real_positions_are_compared(bench, monkeypatch):
    mask = Encode(networks.load("encoder", CPU), 64, 512).arguments["attention_mask"]
    assert mask.float().mean().item() == pytest.approx(0.51, abs=0.005)

    def accelerate(model, options):
        return lambda **inputs: (model(**inputs)[0] * inputs["attention_mask"][..., None],)

    monkeypatch.setattr(model_trials, "accelerate", accelerate)
    status, (row,) = bench("encoder:encode:4x16")
    assert (status, [each.contender for each in row.ours]) == (0, ["opweld", "opweld[accelerate]"])
    assert_all_agree_with_eager(row)


def test_packed_sequences_do_not_see_each_other(monkeypatch):
    monkeypatch.setattr(PackedLora, "sequence_tokens", 4)
    model = PackedLora.adapt(load_model("decoder", CPU, torch.float32))
    arguments = PackedLora(model, 1, 8).arguments
    torch.testing.assert_close(model(**arguments).logits[:, 4:], model(arguments["input_ids"][:, 4:]).logits)


def test_eagers_gradients_leave_the_model_as_it_was():
    model = PackedLora.adapt(load_model("decoder", CPU, torch.float32))
    expected = PackedLora.eager_result(model, 1, 8, calls=3)
    assert not model.is_gradient_checkpointing and not model.get_input_embeddings()._forward_hooks
    assert all(parameter.grad is None for parameter in model.parameters())
    task = PackedLora(model, 1, 8)
    assert expected.count_nonzero() == len(expected) and task.difference(task.step(model), expected) < 1e-6


def test_the_first_generate_is_the_one_that_compiles(compilations, monkeypatch):
    compiled = []
    monkeypatch.setattr(first_generate, "NEW_TOKENS", 3)
    monkeypatch.setattr(first_generate, "PROMPT_TOKENS", 8)
    monkeypatch.setattr(first_generate, "wall_seconds", lambda call, *_: call() or compiled.append(len(compilations)))
    first_generate.seconds_of_calls("decoder", CPU)
    assert 0 < compiled[0] == compiled[1]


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
    ours = [mode, mode | {"max_autotune": False}]
    tuned = mode | {"coordinate_descent_tuning": True}  # It takes longest, and so starts first.
    assert compilations == ([tuned, *ours, mode] if task == "decode" else [*ours, mode, mode])
    assert_all_agree_with_eager(row)
    ours, ablated = (set(each.fused) for each in row.ours)
    assert ours - ablated == kinds


def test_generation_is_checked_on_its_own_tokens(bench, monkeypatch):
    monkeypatch.setattr(Generate, "new_tokens", 3)
    status, (row,) = bench("decoder:generate", "--tokens=8")
    (ours,) = row.ours
    assert status == 0
    assert ours.fused["cache"] == 2  # in the prefill, and in the decode step
    assert_all_agree_with_eager(row)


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
        (["decoder:encode"], "encode needs an encoder"),
        (["decoder:prefill:0x8"], "must be positive"),
        (["decoder:prefill:8"], "unknown task '8'"),
        (["vision:images", "--tokens=8"], "cuts an image into 5 tokens"),
        (["wan-3L", "--tokens=4099"], "make no video"),
        (["decoder", "--liger"], "needs the package liger-kernel"),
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
    assert_all_agree_with_eager(row)


def test_training_is_compared_by_its_gradients():
    model = load_model("decoder", torch.device("cpu"), torch.float32)
    task = Train(model, batch=1, tokens=5)
    expected = task.result(task.step(model))
    assert torch.equal(task.result(task.step(model)), expected)
    model.model.norm.weight.register_hook(torch.zeros_like)
    assert not torch.equal(task.result(task.step(model)), expected)


@pytest.mark.newest
@pytest.mark.parametrize("contender", [contenders.INDUCTOR_FLA, contenders.NO_MASK_FLA], ids=lambda each: each.name)
def test_a_compiled_baseline_with_fla_calls_it(contender, monkeypatch):
    """The package has another name here, since transformers keeps FLA off a CPU."""
    monkeypatch.setitem(sys.modules, "rules", types.SimpleNamespace(rule=lambda x: x + 1))
    monkeypatch.setattr(hub_kernels, "is_torchdynamo_exporting", hub_kernels.is_torchdynamo_exporting)
    rule = hub_kernels.use_kernel_func_from_hub_with_fallback("rule", "rules")(lambda x: x - 1)
    contender.patch(load_model("decoder", CPU, torch.float32))
    assert torch.compile(lambda x: rule(x), backend="eager")(torch.zeros(())) == 1
