"""The interpreter's repairs hold for opweld's launches, and for nothing else."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from opweld.custom_ops.runtime.interpreter_internals import interpret


@triton.jit
def reduce_columns(sums, places, x, LOOK: tl.constexpr):
    LOOK()
    columns = tl.arange(0, 2)
    values = tl.load(x + 2 * tl.arange(0, 1024)[:, None] + columns[None, :])
    tl.store(sums + columns, tl.sum(values, 0))
    tl.store(places + columns, tl.argmax(values, 0))


def reduced(x, look=lambda: None):
    sums, places = torch.empty(2), torch.empty(2, dtype=torch.int32)
    interpret(reduce_columns, 1, {"sums": sums, "places": places, "x": x, "LOOK": look})
    return sums.tolist(), places.tolist()


def test_a_launch_changes_neither_numpy_nor_what_another_thread_computes():
    def to_bfloat16():
        value = interpreter.TensorHandle(numpy.array([257], dtype=numpy.int32), tl.int32)
        return interpreter.interpreter_builder.cast_impl(value, tl.bfloat16).data.item()

    def look():
        with ThreadPoolExecutor(1) as thread:
            seen.update(here=to_bfloat16(), there=thread.submit(to_bfloat16).result(), numpy=dict(vars(numpy)))

    seen, shipped, names = {}, to_bfloat16(), dict(vars(numpy))
    assert reduced(torch.full((1024, 2), torch.nan), look)[1] == [0, 0]
    assert seen["here"] == 0x4380 != shipped
    assert seen["there"] == to_bfloat16() == shipped
    assert all(seen["numpy"][name] is value for name, value in names.items())
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        reduce_columns()


def test_launches_of_several_threads_take_turns():
    builtin = tl.load
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: reduced(torch.full((1024, 2), float(n)))[0], range(16)))
    assert results == [[1024 * n] * 2 for n in range(16)]
    assert tl.load is builtin
