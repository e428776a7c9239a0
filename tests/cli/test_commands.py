import re
import sys

import pytest
import torch
import transformers

from opweld.cli import demo, main
from opweld.configurations import CONFIGURATIONS
from opweld.custom_ops.cases import CASES

LLAMA = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 8}


def fused(kind, output):
    return int(re.search(rf"^{kind} +\d+ +(\d+)", output, re.MULTILINE)[1])


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def checkpoint(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained(tmp_path)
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
    assert [fused(kind, output) for kind in ("attention", "moe", "norm")] == [1, 1, 5]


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


def test_demo_fuses_and_then_times_or_says_that_it_cannot(checkpoint, device, capsys):
    assert main(["demo", checkpoint, "--tokens=200"]) == 0
    output = capsys.readouterr().out
    assert fused("attention", output) == 1
    assert float(re.search(r"^  opweld +(\S+)$", output, re.MULTILINE)[1]) < (2e-2 if device == "cuda" else 1e-5)
    assert ("opweld's speed-up" if device == "cuda" else "the timing were skipped") in output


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
    monkeypatch.delitem(sys.modules, "opweld.models", raising=False)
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
