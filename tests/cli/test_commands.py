import re
import sys

import pytest
import torch
import transformers

import opweld
from opweld.cli import demo, main
from opweld.custom_ops.cases import CASES
from opweld.hf.configurations import CONFIGURATIONS
from opweld.hf.models import load_text_generator

LLAMA = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
LLAMA |= {"head_dim": 64, "vocab_size": 8, "eos_token_id": None}


def fused(kind, output):
    return int(re.search(rf"^{kind} +\d+ +(\d+)", output, re.MULTILINE)[1])


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def checkpoint(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    model.generation_config.suppress_tokens = list(range(5))  # those that are not printed
    model.save_pretrained(tmp_path)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "and"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    return str(tmp_path)


def test_ops_lists_each_schema_with_its_summary(capsys):
    assert main(["ops"]) == 0
    output = capsys.readouterr().out
    for name, case in CASES.items():
        assert re.search(rf"^opweld::{name}\(Tensor .*\n    {re.escape(case.summary)}$", output, re.MULTILINE)


def test_explain_needs_no_memory_for_a_named_configuration(monkeypatch, capsys):
    terabytes = CONFIGURATIONS["qwen3-30b-a3b-4L"] | {"num_hidden_layers": 1, "vocab_size": 2**30}
    monkeypatch.setitem(CONFIGURATIONS, "huge", terabytes)
    assert main(["explain", "huge"]) == 0
    output = capsys.readouterr().out
    assert [fused(kind, output) for kind in ("attention", "moe", "norm")] == [1, 1, 3]


@pytest.mark.parametrize(
    ("config", "heading", "attention"),
    [
        (transformers.BertConfig(num_hidden_layers=1), "(BertModel): a prompt of 512 tokens", 1),
        (transformers.GptOssConfig(num_hidden_layers=2), "(GptOssForCausalLM): a prompt of 4096 tokens", 2),
        (transformers.BartConfig(encoder_layers=1, decoder_layers=1), "(BartModel): a prompt of 1024 tokens", 3),
    ],
)
def test_explain_reads_only_the_configuration_of_a_folder(config, heading, attention, tmp_path, capsys):
    config.save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert heading in output
    assert fused("attention", output) == attention


@pytest.mark.slow
def test_demo_fuses_and_then_times_or_says_that_it_cannot(checkpoint, device, capsys):
    assert main(["demo", checkpoint, "--tokens=200"]) == 0
    output = capsys.readouterr().out
    assert fused("attention", output) == 1
    assert float(re.search(r"^  opweld +(\S+)$", output, re.MULTILINE)[1]) < (2e-2 if device == "cuda" else 1e-5)
    assert ("opweld's speed-up" if device == "cuda" else "the timing were skipped") in output


def test_generate_streams_the_models_text_and_reports_its_speed(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module.forward)
    assert main(["generate", checkpoint, "--prompt=the a", "--max-new-tokens=6", "--greedy"]) == 0
    output = capsys.readouterr()
    model, tokenizer = load_text_generator(checkpoint)
    prompt = tokenizer("the a", return_tensors="pt").input_ids.to(model.device)
    expected = model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :]
    assert output.out.split() == tokenizer.decode(expected, skip_special_tokens=True).split() != []
    assert re.search(rf"4 tokens in, {len(expected)} out; the first after \d+ ms, then [\d.]+ tokens/s", output.err)


def test_generate_with_drafts_streams_the_same_text(checkpoint, capsys):
    command = ["generate", checkpoint, "--prompt=the a", "--max-new-tokens=7", "--greedy"]
    assert main([*command, f"--draft={checkpoint}"]) == 2
    assert "suppress_tokens=[0, 1, 2, 3, 4] is not supported" in capsys.readouterr().err
    model, _ = load_text_generator(checkpoint)
    model.generation_config.suppress_tokens = None
    model.lm_head.weight.data[:5] = 0
    model.lm_head.weight.data[6] = -model.lm_head.weight.data[5]  # so that a word always wins
    model.save_pretrained(checkpoint)
    outputs = []
    with torch.compiler.set_stance("force_eager"):
        for speculation in ([], [f"--draft={checkpoint}", "--drafts=2"]):
            assert main([*command, *speculation]) == 0
            outputs.append(capsys.readouterr())
    assert len(outputs[0].out.split()) == 7
    assert outputs[1].out == outputs[0].out
    assert "4 of 4 drafts accepted" in outputs[1].err
    for option, message in (("--drafts=2", "--drafts needs --draft"), ("--draft=mtp", "no weights named mtp.*")):
        assert main([*command, option]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [["generate", "--prompt=a"], ["bench", "caches", f"--text={__file__}"]])
def test_text_needs_a_tokenizer(command, capsys):
    assert main([*command, "llama-1b"]) == 2
    assert "has random weights and no tokenizer" in capsys.readouterr().err


def test_cache_formats_are_compared_by_size_and_perplexity(checkpoint, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("the a and a the and " * 4)
    assert main(["bench", "caches", checkpoint, f"--text={text}", "--tokens=12"]) == 0
    output = capsys.readouterr().out
    rows = {name: cells for name, *cells in re.findall(r"^\| (\S+) +\| (\d+) +\| ([\d.]+) ", output, re.MULTILINE)}
    assert {name: int(size) for name, (size, _) in rows.items()} == {
        "16-bit": 512,
        "int8-group64": 264,
        "fp8": 264,
        "rk8v4": 204,
    }
    model, tokenizer = load_text_generator(checkpoint)
    windows = tokenizer(text.read_text(), return_tensors="pt").input_ids[0, :24].view(2, 12).to(model.device)
    assert float(rows["16-bit"][1]) == pytest.approx(model(windows, labels=windows).loss.exp().item(), rel=5e-3)
    assert main(["bench", "caches", checkpoint, f"--text={text}"]) == 2
    assert "the text has 26 tokens, fewer than one window of 2048" in capsys.readouterr().err


def test_demo_reports_a_loss_as_it_does_a_win(monkeypatch, capsys):
    monkeypatch.setattr(demo, "wall_seconds", lambda run, *_: run())
    demo.print_times({"eager": lambda: 0.006, "opweld": lambda: 0.002, "inductor": lambda: 0.001}, torch.device("cpu"))
    assert re.findall(r"(\w+) .* speed-up: (\S+)", capsys.readouterr().out) == [
        ("inductor", "0.50x"),
        ("eager", "3.00x"),
    ]


@pytest.mark.parametrize("arguments", [["bench", "ops"], ["bench", "models"], ["explain", "llama-1b", "--gpu"]])
def test_a_missing_gpu_is_named(arguments, no_gpu, capsys):
    assert main(arguments) == 2
    assert "a CUDA device, and torch finds none" in capsys.readouterr().err


def test_missing_transformers_gets_a_hint(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "opweld.hf.models", raising=False)
    monkeypatch.delattr(opweld.hf, "models")
    assert main(["explain", "llama-1b"]) == 2
    assert capsys.readouterr().err == "opweld: error: this needs transformers: install it, or opweld's extra [hf]\n"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--json=no/such/run.json", "the folder 'no/such' does not exist"),
        ("--json=.", "'.' is a folder"),
        ("--chart=chart.txt", "must end in .png or .svg"),
        ("--tokens=0", "'0' is not a positive whole number"),
        ("--variant=opweld.policy", "'opweld.policy' is not KEY=VALUE"),
    ],
)
def test_bad_options_are_refused_before_a_run(option, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "models", option])
    assert message in capsys.readouterr().err


def test_weight_formats_are_compared_by_size_and_perplexity(checkpoint, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("the a and a the and " * 4)
    assert main(["bench", "weights", checkpoint, f"--text={text}", "--tokens=12", "--windows=1"]) == 0
    lines = [line.strip("| ").replace(" ", "").split("|") for line in capsys.readouterr().out.splitlines()[4:]]
    rows = {name: [float(cell.rstrip("%") or "nan") for cell in cells] for name, *cells in lines}
    formats = ["dense", "int4", "int8", "fp8", "fp8-block128", "nvfp4", "mxfp4"]
    assert list(rows)[:10] == [*formats, "int8,W8A8", "fp8,W8A8", "fp8-block128,W8A8"]
    bits, divergences = ({name: row[column] for name, row in rows.items()} for column in (1, 4))
    assert 4 < bits["nvfp4"] < 8 < bits["int8"] < bits["dense"] == 16
    assert divergences["dense"] == 0 < divergences["mxfp4"]
    model, tokenizer = load_text_generator(checkpoint)
    window = tokenizer(text.read_text(), return_tensors="pt").input_ids[:, :12].to(model.device)
    loss = opweld.quantize(model, "mxfp4")(window, labels=window).loss
    assert rows["mxfp4"][2] == pytest.approx(loss.exp().item(), abs=1e-3)


def test_a_quantised_checkpoint_is_a_model_like_any_other(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module.forward)
    opweld.quantize(load_text_generator(checkpoint)[0], "int4").save_pretrained(checkpoint)
    assert isinstance(load_text_generator(checkpoint)[0].model.layers[0].mlp.up_proj, opweld.QuantizedLinear)
    (text := tmp_path / "text.txt").write_text("the a and a the and " * 2)
    assert main(["generate", checkpoint, "--prompt=the a", "--max-new-tokens=2"]) == 0
    assert main(["bench", "caches", checkpoint, f"--text={text}", "--tokens=12"]) == 0
    assert main(["explain", checkpoint]) == 0
    assert fused("attention", capsys.readouterr().out) == 1
    assert main(["bench", "weights", checkpoint, f"--text={text}", "--tokens=12"]) == 2
    assert "is quantised already" in capsys.readouterr().err
