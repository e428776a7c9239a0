import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opweld.cli import main
from opweld.custom_ops.layers.glu.ops import gated_activation, gated_activation_backward
from opweld.custom_ops.runtime.interpreter_internals import interpreting
from opweld.custom_ops.runtime.replay import Replays
from opweld.testing.accuracy import poisoned_allocations


def replace_launcher(monkeypatch, launcher):
    monkeypatch.setattr(gated_activation, "launcher", launcher)
    monkeypatch.setattr(gated_activation, "replays", Replays(gated_activation._compute))


def test_sound_kernels_pass(device, capsys):
    assert main(["verify", "gated_act*", "dot", "--calls=3", f"--device={device}"]) == 0
    assert capsys.readouterr().out == "gated_activation: 3 of 3 calls passed\ndot: 3 of 3 calls passed\n"
    assert not interpreting()


def test_a_wrong_kernel_fails_and_the_printed_command_fails_alike(device, capsys, monkeypatch):
    def slightly_off(out, *arguments, launcher=gated_activation.launcher):
        launcher(out, *arguments)
        out.mul_(1.001)

    replace_launcher(monkeypatch, slightly_off)
    assert main(["verify", "gated_activation", "--calls=6", f"--device={device}"]) == 1
    call, error, command = capsys.readouterr().out.splitlines()[-4:-1]
    assert "gate=torch.float32" in call and "output 0: error" in error
    assert main(command.split()[1:]) == 1
    assert capsys.readouterr().out.splitlines() == [call, error, command, "gated_activation: 0 of 1 calls passed"]


@pytest.mark.parametrize(
    ("argument", "message"), [("rms", "no op is called 'rms'"), ("--device=cuda:99", "no device 'cuda:99' here")]
)
def test_bad_input_is_refused_before_any_call(argument, message, capsys):
    assert main(["verify", "rope", argument]) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out


def test_the_interpreter_asks_for_numpy(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert main(["verify", "dot", "--device=cpu"]) == 2
    assert "this needs numpy" in capsys.readouterr().err


def test_a_kernel_that_is_wrong_only_for_extreme_values_fails(device, capsys, monkeypatch):
    def saturating(out, *arguments, launcher=gated_activation.launcher):
        launcher(out, *arguments)
        out.clamp_(-10_000, 10_000)

    replace_launcher(monkeypatch, saturating)
    assert main(["verify", "gated_activation", "--calls=3", f"--device={device}"]) == 1
    errors = [line for line in capsys.readouterr().out.splitlines() if "AssertionError" in line]
    assert errors and all(re.search(r" with .* in (gate|up)$", line) for line in errors)


def test_a_kernel_that_is_wrong_in_a_single_entry_fails(device, capsys, monkeypatch):
    def one_off(out, *arguments, launcher=gated_activation.launcher):
        launcher(out, *arguments)
        out[(0,) * out.dim()] += 0.001

    replace_launcher(monkeypatch, one_off)
    assert main(["verify", "gated_activation", "--first=156", "--calls=1", f"--device={device}"]) == 1
    assert re.search(r"output 0: error [^ ]+, allowed [^ ]+$", capsys.readouterr().out, re.MULTILINE)


def test_one_ill_conditioned_row_does_not_fail_a_sound_kernel(device):
    """Nine tenths of this call's error are in one entry, where eager happens to round well."""
    assert main(["verify", "rms_norm", "--first=39", "--calls=1", f"--device={device}"]) == 0


def test_a_call_without_tokens_has_no_output_to_compare(device):
    assert main(["verify", "chunk_gated_delta_rule", "--first", "7", "--calls", "1", "--device", device]) == 0


@pytest.mark.slow
def test_several_processes_print_the_same(device, capsys):
    assert main(["verify", "gated_act*", "dot", "--calls=2", "--jobs=2", f"--device={device}"]) == 0
    assert capsys.readouterr().out == "gated_activation: 2 of 2 calls passed\ndot: 2 of 2 calls passed\n"


def test_what_a_kernel_leaves_unwritten_is_nan_in_a_backward_and_in_a_repeated_call(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    for op in (gated_activation, gated_activation_backward):
        monkeypatch.setattr(op, "launcher", lambda *arguments: None)
        monkeypatch.setattr(op, "replays", Replays(op._compute))
    gate, up = (torch.ones(8, device=device, requires_grad=True) for _ in range(2))
    for _ in range(3):
        gated_activation(gate, up).sum().backward()
    with poisoned_allocations():
        out = gated_activation(gate, up)
        assert out.isnan().all() and torch.autograd.grad(out.sum(), gate)[0].isnan().all()


def test_other_threads_allocate_as_ever():
    with poisoned_allocations(), ThreadPoolExecutor(1) as pool:
        own, others = torch.empty(1000, dtype=torch.int32), pool.submit(torch.empty, 9, dtype=torch.int16)
        assert (own == 2**30 - 1).all() and not (others.result() == 2**14 - 1).all()


def test_a_run_says_how_far_it_has_come(device, capsys):
    assert main(["verify", "dot", "transpose", "--first=4", "--calls=2", f"--device={device}"]) == 0
    assert capsys.readouterr().err == "".join(f"calls 4 to {last} are done, and 0 failed\n" for last in (4, 5))
