"""`opweld generate --prompts`."""

import errno
import io
import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opweld
from opweld.cli import batch, main, result_file
from opweld.cli.prompt_file import read_prompts
from opweld.hf.batching import Batching
from opweld.hf.serving.served import Served
from opweld.hf.serving.text import StopFilter
from tests.cli.chat_model import POSITIONS, plain_answer

CHAT = [{"role": "user", "content": "tell me"}]


@pytest.fixture
def prompts(tmp_path):
    return tmp_path / "prompts.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def generate(folder, prompts, output):
    def run(lines, *options):
        prompts.write_text("".join(f"{json.dumps(line) if line else ''}\n" for line in lines))
        files = [f"--prompts={prompts}", f"--output={output}"]
        return main(["generate", folder, *files, "--dtype=float32", "--max-new-tokens=6", *options])

    return run


def results_in(path):
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda each: (each["line"], each["sample"]))


@pytest.mark.newest
def test_each_line_is_answered_with_its_own_settings(generate, folder, output, capsys):
    whole = plain_answer(folder, "once upon", 20)
    lines = [
        {"prompt": "once upon", "id": {"set": "é"}},
        None,
        {"messages": CHAT, "max_tokens": 11, "repetition_penalty": 1.8, "id": 0},
        {"prompt": "once upon", "max_new_tokens": 20, "stop": whole[9:14]},
        {"prompt": "a", "n": 2, "temperature": 2, "seed": 7},
        {"prompt": "a", "temperature": 2, "seed": 8},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": word} for word in ("tell", "me")]}]},
    ]
    assert generate(lines) == 0
    text, chat, stopped, first, second, seeded, parts = results_in(output)
    assert text == {
        "line": 1,
        "id": {"set": "é"},
        "sample": 0,
        "text": plain_answer(folder, "once upon", 6),
        "finish_reason": "length",
        "prompt_tokens": 10,
        "completion_tokens": 6,
        "checksum": text["checksum"],
    }
    assert (chat["line"], chat["id"], chat["text"]) == (3, 0, plain_answer(folder, CHAT, 11, repetition_penalty=1.8))
    assert (stopped["text"], stopped["finish_reason"]) == (whole.partition(whole[9:14])[0], "stop")
    assert first["text"] != second["text"] == seeded["text"] and second["sample"] == 1
    assert parts["text"] == plain_answer(folder, CHAT, 6)
    assert "7/7" in capsys.readouterr().err


def test_results_go_to_standard_output_by_default(folder, prompts, capsys):
    prompts.write_text('{"prompt": "tell me", "temperature": 2, "max_tokens": 9}')
    assert main(["generate", folder, f"--prompts={prompts}", "--chat", "--greedy", "--dtype=float32"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == plain_answer(folder, CHAT, 9)


def test_the_models_options_apply(generate, monkeypatch):
    seen, accelerate = [], opweld.accelerate
    monkeypatch.setattr(opweld, "accelerate", lambda model, cache: seen.extend([accelerate(model, cache), cache]))
    assert generate([{"prompt": "a"}], "--dtype=bfloat16", "--weights=int8", "--cache=fp8") == 0
    model, cache = seen
    assert (model.dtype, cache) == (torch.bfloat16, "fp8")
    assert isinstance(model.model.layers[0].mlp.up_proj, opweld.QuantizedLinear)


def test_a_model_that_the_engine_cannot_run_is_refused(generate, monkeypatch, capsys):
    monkeypatch.setattr(Batching, "_can_run", lambda batching: False)
    assert generate([{"prompt": "a"}]) == 2
    assert "the engine cannot run" in capsys.readouterr().err


def test_a_line_that_fails_is_named_and_the_rest_go_on(generate, output, capsys):
    lines = [{"prompt": "a", "max_tokens": POSITIONS}, {"prompt": ""}, {"prompt": "a", "logit_bias": {"999": 1}}]
    lines += [{"messages": [{"role": "jester", "content": "a"}]}, {"prompt": "b"}]
    assert generate(lines) == 1
    failures = sorted(line.partition(", line ")[2] for line in capsys.readouterr().err.splitlines() if "failed" in line)
    for number, (failure, reason) in enumerate(
        zip(failures, ["positions", "no tokens", "999", "jest"], strict=True), 1
    ):
        assert failure.startswith(f"{number} failed") and reason in failure
    assert [each["line"] for each in results_in(output)] == [5]
    assert generate([{"prompt": "a"}] * 4 + lines[4:], "--resume") == 0
    assert [each["line"] for each in results_in(output)] == [1, 2, 3, 4, 5]


def test_an_interrupted_run_is_resumed_with_few_lines_in_memory(generate, folder, output, monkeypatch):
    lines, asked, submit = [{"prompt": letter, "n": 2} for letter in "abcd"], [], Served.submit

    def interrupt_the_sixth(served, key, *given):
        asked.append(key)
        if len(asked) == 6:
            assert len(results_in(output)) >= 4
            raise KeyboardInterrupt
        submit(served, key, *given)

    monkeypatch.setattr(batch, "IN_FLIGHT", 2)
    monkeypatch.setattr(Served, "submit", interrupt_the_sixth)
    assert generate(lines) == 130
    kept = output.read_bytes()
    output.write_bytes(kept + b'{"line": 4, "sam')
    assert generate(lines, "--resume") == 0
    assert output.read_bytes().startswith(kept) and len(asked) - 6 == 8 - kept.count(b"\n")
    expected = [(plain_answer(folder, letter, 6), sample) for letter in "abcd" for sample in (0, 1)]
    assert [(each["text"], each["sample"]) for each in results_in(output)] == expected


def test_earlier_results_are_never_overwritten_or_mixed_with_others(generate, output, capsys):
    lines = [{"prompt": "a"}]
    assert generate(lines) == 0
    results = output.read_bytes()
    for content, arguments, message in [
        (results, [lines], "is not empty: add --resume"),
        (results, [[{"prompt": "b"}], "--resume"], "its line 1 was made with another line 1"),
        (results, [lines, "--resume", "--chat"], "or other options"),
        (b"my notes", [lines, "--resume"], "its line 1 is not a result"),
        (results + b'{"prompt": "a"}\n', [lines, "--resume"], "its line 2 is not a result"),
    ]:
        output.write_bytes(content)
        assert generate(*arguments) == 2
        assert message in capsys.readouterr().err and output.read_bytes() == content
    output.write_bytes(results.rstrip())
    assert generate(lines, "--resume") == 0
    assert "has all 1 results already" in capsys.readouterr().err and output.read_bytes() == results
    with result_file.writing_results(output, lambda result: None):
        assert generate(lines, "--resume") == 2
    assert "another run is writing" in capsys.readouterr().err


def test_a_full_disk_leaves_no_half_line(output, monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            if self.tell() == 20:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[: 20 - self.tell()])

    monkeypatch.setattr(result_file, "FileIO", Filling)
    with result_file.writing_results(output) as write:
        write({"line": 1})
        with pytest.raises(OSError, match=r"results\.jsonl: No space left"):
            write({"line": 2})
    assert output.read_bytes() == b'{"line": 1}\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "this is not one JSON object"),
        (b'"a"', "each line must be an object"),
        (b'{"text": "a"}', 'a line needs either "prompt" or "messages"'),
        (b'{"prompt": ["a"]}', '"prompt" must be a string'),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'{"prompt": "caf\xe9"}', "this is not text in UTF-8"),
        (b'{"prompt": "\\ud83d"}', "this is not text in UTF-8"),
        (b'{"prompt": "a", "temp": 1}', "'temp' is not supported"),
        (b'{"prompt": "a", "top_p": 1.5}', "top_p is 1.5, but must be a number from 0 to 1"),
        (b'{"prompt": "a", "seed": true}', "seed is true, but must be a whole number"),
        (b'{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "max_new_tokens contradicts"),
        (b'{"prompt": "a", "n": 99999999999}', "n is 99999999999, but must be at most"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "message 1 has the role 'User'"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has no content"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_loaded_or_written(line, message, prompts, output, capsys):
    prompts.write_bytes(b'{"prompt": "a"}\n\n' + line)
    assert main(["generate", "no/model", f"--prompts={prompts}", f"--output={output}"]) == 2
    assert f"prompts.jsonl, line 3: {message}" in capsys.readouterr().err
    assert not output.exists()


def test_a_file_from_windows_reads_the_same(prompts):
    prompts.write_bytes('\ufeff{"prompt": "é\u2028", "seed": null, "max_tokens": 2.0}\r\n \r\n{"prompt": "b"}'.encode())
    read = [(each.line, each.content, each.settings) for each in read_prompts(prompts)]
    assert read == [(1, "é\u2028", {"max_new_tokens": 2}), (3, "b", {})]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompts=a", "--draft=b"], "--draft needs --prompt"),
        (["--prompts=a", "--resume"], "--resume needs --output"),
        (["--prompt=a", "--output=b"], "--output needs --prompts"),
        (["--prompt=a", "--weights=int5"], "int5"),
        ([f"--prompts={os.devnull}"], "must be a regular file"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, capsys):
    assert main(["generate", "no/model", *options]) == 2
    assert message in capsys.readouterr().err


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stream_is_cut_where_the_whole_text_would_be(pieces, stop):
    stream = StopFilter([stop])
    assert "".join(map(stream.feed, pieces)) + stream.flush() == "".join(pieces).partition(stop)[0]
