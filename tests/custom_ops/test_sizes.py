"""Every op at sizes of nothing, at many lengths, and past 2^31 elements."""

import collections
import dataclasses
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime import registration
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.custom_ops.runtime.registration import as_tuple
from opweld.testing.accuracy import assert_meets_contract, results_of
from tests.custom_ops.drawing import calls_by_size, covering, every_op, tensors_in
from tests.custom_ops.sized_calls import sized_call


def call_of(case, batch, tokens, device):
    names = (argument.name for argument in case.op._schema.arguments)
    return dict(zip(names, sized_call(case.name, batch, tokens, device), strict=False))


def empty_axes(arguments):
    tensors = tensors_in(arguments).items()
    return {(name, axis) for name, tensor in tensors for axis, size in enumerate(tensor.shape) if size == 0}


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
@every_op
def test_no_sequences_or_no_tokens(case, batch, tokens, device):
    assert_meets_contract(case, call_of(case, batch, tokens, device))


@pytest.mark.slow
@every_op
def test_every_axis_that_can_be_empty(case, device):
    for _, arguments in covering(calls_by_size(case, torch.bfloat16, device, 100), empty_axes):
        assert_meets_contract(case, arguments)


class LaunchersOnMeta(TorchDispatchMode):
    """Meta tensors cost nothing at any size, but would reach only an op's fake implementation."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "opweld":
            return func(*args, **kwargs or {})
        with mock.patch.object(registration, "_has_kernels", lambda device: True):
            return next(op for op in registration.OPS if op.overload is func)._compute(args)


@pytest.mark.no_device
@pytest.mark.parametrize("count", [12, pytest.param(50, marks=pytest.mark.slow)])
@every_op
def test_lengths_do_not_multiply_compilations(case, count):
    backend, binders, variants = make_backend(GPUTarget("cuda", 90, 32)), {}, collections.defaultdict(set)

    def note(launch):
        kernel = launch.kernel
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
        # These choose their tiles by size, from a short list.
        by_size = case.name in ("matmul", "dot") or kernel.__name__ in ("tiled_gemm", "combine_splits")
        tile = [launch.arguments[each.name] for each in kernel.params if each.is_constexpr and by_size]
        variants[kernel.__name__, *tile].add(repr(binders[kernel](**launch.arguments)[1:]))

    for tokens in torch.linspace(1000, 50_000, count).int().tolist():
        with intercepted_launches(note), LaunchersOnMeta():
            results_of(case.op, case, call_of(case, 1, tokens, "meta"), True, lambda outputs: outputs)
    assert variants
    assert {name: len(seen) for name, seen in variants.items() if len(seen) > 4} == {}


def as_the_last_of(batch, case, tokens):
    """The op on one sequence, which it finds at the end of a batch of copies."""
    whole = tensors_in(call_of(case, batch, tokens, "meta"))

    def last_of(big, small):
        return big[tuple(slice(size - own, None) for size, own in zip(big.shape, small.shape, strict=True))]

    def extended(tensor, shape):
        if tensor.shape == shape:
            return tensor
        axis = next(axis for axis, size in enumerate(shape) if size != tensor.shape[axis])
        places = torch.arange(shape[axis] - tensor.shape[axis], device=tensor.device) % tensor.shape[axis]
        return torch.cat((tensor.detach().index_select(axis, places), tensor), axis)

    def op(**arguments):
        tensors = {name: extended(arguments[name], tensor.shape) for name, tensor in whole.items()}
        outputs = as_tuple(case.op(**arguments | tensors))
        for name in tensors.keys() & case.mutates:
            arguments[name].copy_(last_of(tensors[name], arguments[name]))
        alone = as_tuple(case.op(**call_of(case, 1, tokens, "meta")))
        return tuple(big if big is None else last_of(big, small) for big, small in zip(outputs, alone, strict=True))

    return dataclasses.replace(case, op=op)


def most_elements(case, batch, tokens):
    """In the largest tensor of those that grow with the batch."""

    def sizes(batch):
        arguments = call_of(case, batch, tokens, "meta")
        return [x.numel() for x in (*arguments.values(), *as_tuple(case.op(**arguments))) if torch.is_tensor(x)]

    return max((more - fewer for more, fewer in zip(sizes(batch), sizes(0), strict=True)), default=0)


# These have no independent sequences. Those that can be so large have tests of their own.
UNBATCHED = (
    *("varlen", "paged", "moe_pack", "moe_reduce", "metadata", "moe_sort"),
    *("group_gemm", "nms", "dequantize", "dot"),
)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if not any(part in name for part in UNBATCHED)])
def test_the_last_sequence_past_2_to_the_31(name, whole_gpu):
    if torch.cuda.mem_get_info()[1] < 64 << 30:
        pytest.skip("needs a 64 GiB GPU")
    case, tokens = CASES[name], 128
    batch = 2**31 // most_elements(case, 1, tokens) + 2
    assert_meets_contract(as_the_last_of(batch, case, tokens), call_of(case, 1, tokens, "cuda"))
