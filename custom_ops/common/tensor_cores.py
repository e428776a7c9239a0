"""Products on the tensor cores and the steps after them, where what Triton does by itself is slow or wrong."""

import triton
import triton.language as tl

from opweld.custom_ops.runtime.interpreter_internals import interpreted_as


@triton.jit
def sum_slices(acc: tl.tensor) -> tl.tensor:
    """The sum of [slices, m, n], where each warp holds a slice.

    `tl.sum` would have every warp add up every element by shuffles, which takes microseconds. Splitting makes Triton
    share the elements out among the threads first.
    """
    acc = acc.permute(1, 2, 0)
    for _ in tl.static_range(5):
        if acc.shape[2] > 1:
            even, odd = acc.reshape(acc.shape[0], acc.shape[1], acc.shape[2] // 2, 2).split()
            acc = even + odd
    return acc.reshape(acc.shape[0], acc.shape[1])


@triton.jit
def _as_it_is(acc: tl.tensor) -> tl.tensor:
    return acc


@interpreted_as(_as_it_is)
@triton.jit
def awaited(acc: tl.tensor) -> tl.tensor:
    """Makes a step of a loop wait for its products. It costs no instruction.

    Triton 3.6 leaves Hopper's products running into the next step even when their left operand is in registers, and
    that step then overwrites them (triton-lang/triton#9433). The same befalls an operand in shared memory that the
    step also reads for something else: the next tile is fetched into its place.
    """
    return tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)


@triton.jit
def _round_by_bits(x: tl.tensor) -> tl.tensor:
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@interpreted_as(_round_by_bits)
@triton.jit
def rounded_to_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores only drop the low bits. That shrinks every product, and more than doubles the error."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@interpreted_as(_round_by_bits)
@triton.jit
def _rounded_by_tma(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    """`tl.dot` at a precision from `numerics.dot_precision`, or in "tma_tf32" if TMA has rounded the operands."""
    if PRECISION == "rounded_tf32":
        acc = awaited(tl.dot(rounded_to_tf32(left), rounded_to_tf32(right), acc, input_precision="tf32"))
    elif PRECISION == "tma_tf32":
        acc = tl.dot(_rounded_by_tma(left), _rounded_by_tma(right), acc, input_precision="tf32")
    else:
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    return acc


@triton.jit
def accumulate(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr, acc: tl.tensor) -> tl.tensor:
    """`dot`, as one step of a long sum.

    True float32 is added term by term, and a single chain of thousands rounds several times as much as cuBLAS. So each
    step has a chain of its own. Triton would fold a plain addition back into the product.
    """
    return tl.fma(dot(left, right, PRECISION), 1.0, acc) if PRECISION == "ieee" else dot(left, right, PRECISION, acc)


@triton.jit
def score(queries: tl.tensor, keys: tl.tensor, PRECISION: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    """`queries @ keys.T`. True float32 is added term by term, where one long chain rounds more than cuBLAS can."""
    if PRECISION == "ieee":
        CHAINS: tl.constexpr = min(4, queries.shape[1] // 16)
        lefts = queries.reshape(queries.shape[0], CHAINS, queries.shape[1] // CHAINS).permute(1, 0, 2)
        rights = keys.reshape(keys.shape[0], CHAINS, keys.shape[1] // CHAINS).permute(1, 2, 0)
        qk = tl.sum(dot(lefts, rights, PRECISION), 0)
        if acc is not None:
            qk += acc
    else:
        qk = dot(queries, keys.T, PRECISION, acc)
    return qk
