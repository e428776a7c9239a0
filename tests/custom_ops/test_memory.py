"""Every op reads its tensors wherever they lie, and writes nothing else."""

import dataclasses
import functools
import mmap

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime.registration import as_tuple
from opweld.testing.accuracy import assert_meets_contract, results_of, with_values
from opweld.testing.capture import rolled
from opweld.testing.drawing import with_layout
from tests.custom_ops.drawing import calls_by_size, covering, every_op, tensors_in

MAP_NORESERVE = 0x4000
WRITERS = [name for name, case in CASES.items() if case.mutates]


def calls_with_values(case, device, count):
    calls = calls_by_size(case, torch.bfloat16, device, count)
    return [call for call in calls if all(map(torch.numel, tensors_in(call[1]).values()))]


def long_axes(arguments):
    tensors = tensors_in(arguments).items()
    return {(name, axis) for name, tensor in tensors for axis, size in enumerate(tensor.shape) if size > 2}


def typical_call(case, device):
    """A small one, with many axes along which an index can go wrong."""
    calls = [arguments for _, arguments in calls_with_values(case, device, 12)]
    return max(calls[: len(calls) // 2 + 1], key=lambda arguments: len(long_axes(arguments)))


def through(change, function, case, names=None):
    """`function`, with `change` made to its tensors and to its outputs' gradients."""

    @functools.wraps(function)
    def call(**arguments):
        changed = {name: change(x) for name, x in tensors_in(arguments).items() if names is None or name in names}
        outputs = function(**arguments | changed)
        for name in changed.keys() & case.mutates:
            arguments[name].copy_(changed[name])
        for output in as_tuple(outputs):
            if output is not None and output.requires_grad:
                output.register_hook(lambda grad: grad if grad is None else change(grad))
        return outputs

    return call


def far_apart(tensor, innermost):
    """Each stride fits in int32, and an index times it does not. Only the pages that hold an element exist."""
    period, strides = -(-tensor.numel() // 64) * 64, list(tensor.contiguous().stride())
    for axis, size in enumerate(tensor.shape):
        if size > 2 and (innermost or axis < tensor.dim() - 1):
            strides[axis] += min(2**32 // (size - 1), 3 << 29) // period * period
    # An offset that has wrapped round finds zeros here, and does not crash the process.
    margin = (tensor.dim() + 1) << 32
    size = 2 * margin * tensor.element_size()
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return tensor.new_empty(0).set_(storage, margin, tensor.shape, strides).copy_(tensor)


def assert_reaches(case, arguments, innermost, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    op = through(functools.partial(far_apart, innermost=innermost), case.op, case)
    assert_meets_contract(dataclasses.replace(case, op=op), arguments)


@every_op
def test_rows_more_than_2_to_the_31_elements_apart(case, monkeypatch):
    assert_reaches(case, typical_call(case, "cpu"), False, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("innermost", [False, True], ids=["rows", "elements"])
@every_op
def test_every_axis_of_every_argument_past_2_to_the_31(case, innermost, monkeypatch):
    for _, arguments in covering(calls_with_values(case, "cpu", 40), long_axes):
        # Each element takes a page.
        if not innermost or sum(map(torch.numel, tensors_in(arguments).values())) < 100_000:
            assert_reaches(case, arguments, innermost, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
@every_op
def test_expanded_tensors_and_gradients(case, axis, device):
    """The gradient of a sum has strides of 0. Indices stay as they are, since some must be distinct."""

    def expanded(tensor):
        return tensor.narrow(axis, 0, 1).expand_as(tensor) if tensor.dim() and tensor.numel() else tensor

    arguments = typical_call(case, device)
    names = {name for name, tensor in tensors_in(arguments).items() if tensor.is_floating_point()} - {*case.mutates}
    # Constant rows are no fair test of accuracy, so the op is held to its own error on dense copies.
    dense = through(lambda tensor: expanded(tensor).contiguous(), case.op, case, names)
    op = through(expanded, case.op, case, names)
    assert_meets_contract(dataclasses.replace(case, op=op, reference=functools.wraps(case.reference)(dense)), arguments)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["offset", pytest.param("reversed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.differentiable])
def test_gradients_that_come_with_other_strides(name, layout, device):
    case = CASES[name]
    op = through(lambda grad: with_layout(grad, layout), case.op, case, names=())
    assert_meets_contract(dataclasses.replace(case, op=op), typical_call(case, device))


@every_op
def test_only_what_an_op_mutates_is_written_and_only_its_present_values_count(case, device):
    """The tensors are columns of wider ones. They get new values in place, which nothing cached may outlive."""

    def memory():
        return [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage().clone()) for x in tensors.values()]

    arguments = typical_call(case, device)
    tensors = {name: with_layout(tensor, "padded") for name, tensor in tensors_in(arguments).items()}
    before, in_place = memory(), dataclasses.replace(case, mutates=())
    results_of(case.op, in_place, arguments | tensors, True)
    for name in tensors.keys() & case.mutates:
        tensors[name].copy_(arguments[name])
    assert all(map(torch.equal, memory(), before))

    fresh = with_values(arguments | tensors, rolled)
    for name, tensor in tensors.items():
        tensor.data.copy_(fresh[name])
    reused, expected = (results_of(case.op, case, call, False) for call in (arguments | tensors, fresh))
    torch.testing.assert_close(reused, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", WRITERS)
def test_an_expanded_tensor_is_not_written_to(name, device):
    case, refused = CASES[name], set()
    for _, arguments in calls_with_values(case, device, 24):
        for written in tensors_in(arguments).keys() & case.mutates:
            if len(tensor := arguments[written]) > 1:
                with pytest.raises(ValueError, match=f"{written} is an expanded tensor"):
                    case.op(**arguments | {written: tensor[:1].expand_as(tensor)})
                refused.add(written)
    assert refused
