"""From a slot's codes in shared memory to the two left operands of a step.

A warp has one strip, and a thread the four outputs of its words: two for each operand. Planes are [strips, spans, 8
words, inputs of a span].
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from opweld.custom_ops.common.hopper.wgmma import WGMMA_M, as_operand
from opweld.custom_ops.common.pdl import prefetch
from opweld.custom_ops.gemm.quantized.fields import decode, scale_values, zero_values
from opweld.custom_ops.gemm.quantized.weights import address, scaled

STRIPS = gl.constexpr(4)
_PLANES = gl.constexpr(gl.BlockedLayout([1, 1, 1, 2], [1, 1, 8, 4], [4, 1, 1, 1], [3, 2, 1, 0]))


@gluon.constexpr_function
def _as_stored(lines: int) -> gl.DistributedLinearLayout:
    """`_PLANES`, for [strips, lines, 64]. A tile is two lines, whose swizzle puts its eight rows in different banks."""
    tiles = [[0, 1 << bit, 0] for bit in range(1, lines.bit_length() - 1)]
    lanes = [[0, 0, 2], [0, 0, 4], [0, 0, 16], [0, 0, 32], [0, 1, 0]]
    return gl.DistributedLinearLayout([[0, 0, 1], [0, 0, 8], *tiles], lanes, [[1, 0, 0], [2, 0, 0]], [], [4, lines, 64])


@gluon.constexpr_function
def _along(axis: int) -> gl.SliceLayout:
    layout = _PLANES.value
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def warps_of_planes() -> tl.tensor:
    return gl.arange(0, STRIPS, _along(0))[:, None, None, None]


@gluon.jit
def load_factors(
    weight: tl.tensor, F: tl.constexpr, strips: tl.tensor, start_k: tl.tensor, BLOCK_K: tl.constexpr, SPAN: tl.constexpr
) -> tl.tuple:
    """The words of the scales and then of the zero points, untouched, so that nothing waits for them yet."""
    SCALE_WORDS: gl.constexpr = 0 if F.scales is None else F.scale_bits // 8
    offs_k = gl.arange(0, BLOCK_K // SPAN, _along(1))[None, :, None, None] * SPAN
    groups, later = (start_k + offs_k) // F.group, 0
    if BLOCK_K % F.group == 0:  # A thread's addresses then differ by constants.
        groups, later = start_k // F.group, offs_k // F.group
    places = gl.arange(0, 8, _along(2))[None, None, :, None]
    words: tl.tuple = ()
    for INDEX in gl.static_range(SCALE_WORDS):
        first = address(weight, F, "scales", 0, strips, groups, gl.int32) + places * SCALE_WORDS
        words += (gl.load(first + (later * 8 * SCALE_WORDS + INDEX)),)
    if F.zeros is not None:
        words += (gl.load(address(weight, F, "zeros", 0, strips, groups, gl.int16) + places + later * 8),)
    return words


@gluon.jit
def prefetch_factors(weight: tl.tensor, F: tl.constexpr, strips: tl.tensor, start_k: tl.tensor) -> None:
    """Those of a step of 128 inputs."""
    groups = (start_k + gl.arange(0, 8, _along(2))[None, None, :, None] * 16) // F.group
    if F.scales is not None:
        prefetch(address(weight, F, "scales", 0, strips, groups, gl.int8), True)
    if F.zeros is not None:
        prefetch(address(weight, F, "zeros", 0, strips, groups, gl.int8), True)


@gluon.jit
def load_planes(
    codes: gl.shared_memory_descriptor, factors: tl.tuple, F: tl.constexpr, DTYPE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tuple:
    """The weights, but for their channel scales."""
    KIND: gl.constexpr = F.kind
    SPANS: gl.constexpr = codes.shape[1] * 8 // SPAN
    by_tile = codes.load(_as_stored(codes.shape[1])).reshape(STRIPS, SPANS, SPAN // 16, 8, 16)
    words = gl.convert_layout(by_tile.permute(0, 1, 3, 2, 4).reshape(STRIPS, SPANS, 8, SPAN), _PLANES, True)
    scales, zeros = (), ()
    if F.scales is not None:
        scales = scale_values(factors[: F.scale_bits // 8], F, DTYPE)
    if F.zeros is not None:
        zeros = zero_values(factors[len(factors) - 1].to(gl.int32), F, DTYPE)
    planes: tl.tuple = ()
    for INDEX in gl.static_range(4):
        planes += (decode(words, INDEX, KIND, gl.float16 != DTYPE),)
    return scaled(planes, scales, zeros, F)


@gluon.jit
def operand_of(first: tl.tensor, second: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    rows = gl.join(first, second).permute(0, 4, 2, 1, 3).reshape(WGMMA_M, first.shape[1] * first.shape[3])
    return as_operand(rows, first.dtype, BLOCK_M)


@gluon.jit
def by_token(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The products of the two operands as [tokens, outputs]."""
    TOKENS: gl.constexpr = first.shape[1]
    return gl.join(first, second).reshape(STRIPS, 2, 8, TOKENS, 2).permute(3, 0, 2, 4, 1).reshape(TOKENS, 2 * WGMMA_M)
