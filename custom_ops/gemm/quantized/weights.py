"""Tiles of a quantised weight, decoded in the registers from which the tensor cores take them.

A thread reads whole words and owns every output in them. The reshapes below only tell Triton so, and move nothing. In
return a tile's rows are not in the outputs' order, and `in_output_order` sorts the product out once, at the end.

Triton carries the tensor cores' layout back to the loads only if nothing but loads and constants feeds the operand. One
`tl.arange` among the values would send every decoded weight through shared memory.
"""

import triton
import triton.language as tl

from opweld.custom_ops.gemm.quantized.fields import decode, middle, scale_values, shortfall, zero_values
from opweld.custom_ops.gemm.quantized.row_major import load_rows_of_codes
from opweld.custom_ops.gemm.quantized.source import Format, Plane


@triton.constexpr_function
def span(format: Format, block_k: int) -> int:
    return format.span(block_k)


@triton.constexpr_function
def _plane(format: Format, name: str) -> Plane:
    return getattr(format, name)


@triton.jit
def address(
    tensor: tl.tensor,
    F: tl.constexpr,
    NAME: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    steps: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Pointers of `dtype` into the plane of that name."""
    PLANE: tl.constexpr = _plane(F, NAME)
    SIZE: tl.constexpr = dtype.primitive_bitwidth // 8
    offsets = tl.cast(expert, tl.int64) * (PLANE.expert // SIZE) + tl.cast(strips, tl.int64) * (PLANE.strip // SIZE)
    start = tensor.to(tl.pointer_type(dtype)) + (offsets + PLANE.offset // SIZE)
    return start + tl.cast(steps, tl.int64) * (PLANE.step // SIZE)


@triton.jit
def load_codes(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    start_k: tl.tensor,
    dtype: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """The codes of SLICES x BLOCK_K inputs, with scales and zero points: a plane of each for each output of a word.

    Planes are [slices, strips, spans, tiles of a span, 8, 16]. `strips` is [1, n, 1, 1], and each of the weight's three
    pointers is that or a scalar. EVEN_K says that no input is past the last. Those that are get stand-in weights,
    which are finite if the real ones are.
    """
    KIND: tl.constexpr = F.kind
    IN_WORD: tl.constexpr = F.in_word
    SPAN: tl.constexpr = span(F, BLOCK_K)
    # A thread's pointers differ by constants, and move by one scalar from step to step.
    offsets = tl.arange(0, SLICES)[:, None, None, None] * BLOCK_K
    tiles = offsets // 16 + tl.arange(0, BLOCK_K // 16)[None, None, :, None]
    pointers = address(weight[0], F, "codes", expert, strips, tiles, tl.int16) + tl.arange(0, 128)[None, None, None, :]
    pointers += tl.cast(start_k // 16, tl.int64) * (F.codes.step // 2)
    # A weight is read once, and must not push the activations out of the caches.
    if EVEN_K:
        words = tl.load(pointers, eviction_policy="evict_first")
    elif dtype == tl.float16 and F.scales is not None and (KIND == "int4" or KIND == "int8"):
        # A code of 0 is far from the zero point, and could overflow where no weight does. The last tile is read again.
        beyond = tl.maximum(start_k // 16 + tiles - (F.inputs - 1) // 16, 0)
        words = tl.load(pointers - beyond.to(tl.int64) * (F.codes.step // 2), eviction_policy="evict_first")
    else:
        words = tl.load(pointers, start_k + tiles * 16 < F.inputs, 0, eviction_policy="evict_first")
    words = words.reshape(SLICES, strips.shape[1], BLOCK_K // SPAN, SPAN // 16, 8, 16)

    spans = start_k + offsets + tl.arange(0, BLOCK_K // SPAN)[None, None, :, None] * SPAN
    if not EVEN_K:
        spans = tl.minimum(spans, (F.inputs - 1) // 16 * 16)
    if F.across:
        scales, zeros = _factors_across(weight, F, expert, strips, spans, dtype)
    else:
        scales, zeros = _factors(weight, F, expert, strips, spans // F.group, dtype)
    codes: tl.tuple = ()
    for INDEX in tl.static_range(IN_WORD):
        codes += (decode(words, INDEX, KIND, dtype != tl.float16).to(dtype),)
    return codes, scales, zeros


@triton.jit
def scaled(codes: tl.tuple, scales: tl.tuple, zeros: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The planes of the weights, but for their channel scales."""
    KIND: tl.constexpr = F.kind
    INTEGERS: tl.constexpr = KIND == "int4" or KIND == "int8"
    dtype: tl.constexpr = codes[0].dtype
    BFLOAT: tl.constexpr = dtype != tl.float16
    planes: tl.tuple = ()
    for INDEX in tl.static_range(len(codes)):
        values = codes[INDEX]
        if F.zeros is not None:
            values -= zeros[INDEX]
        elif INTEGERS and middle(KIND, BFLOAT) != 0:
            values -= tl.cast(middle(KIND, BFLOAT), dtype)
        if F.scales is not None:
            scale = scales[INDEX]
            if INTEGERS and F.channel_scales is None and F.scale_kind != "float16" and not BFLOAT:
                # The marlin ops' scales come as they are. A small one would underflow, so its codes lend it their bits.
                scale = scale.to(tl.float32)
                small = tl.abs(scale) < 1
                values *= tl.where(small, 1 / 128, 1.0).to(dtype)
                scale = tl.where(small, scale * 128, scale)
            values *= scale.to(dtype)
        elif not INTEGERS:
            values *= tl.cast(2.0 ** shortfall(KIND, BFLOAT), dtype)
        planes += (values,)
    return planes


@triton.jit
def joined(planes: tl.tuple) -> tl.tensor:
    """With a dimension for the low bit of the plane's number, and then one for its high bit if it has one."""
    pairs = tl.join(planes[0], planes[1])
    return tl.join(pairs, tl.join(planes[2], planes[3])) if len(planes) == 4 else pairs


@triton.jit
def load_tile(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    start_k: tl.tensor,
    dtype: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K], but for the channel scales. Each of a group of four warps gets rows of its own strip."""
    if F.by_rows:
        WIDE: tl.constexpr = dtype if F.scales is None else tl.float32  # A block's scale may be too small for float16.
        tile, scales = load_rows_of_codes(weight, F, expert, strips, start_k, WIDE, 1, BLOCK_K, EVEN_K)
        if F.scales is not None:
            tile = (tile * scales).to(dtype)
    else:
        codes, scales, zeros = load_codes(weight, F, expert, strips, start_k, dtype, 1, BLOCK_K, EVEN_K)
        tile = joined(scaled(codes, scales, zeros, F)).reshape(strips.shape[1], BLOCK_K // 16, 8, 16, 2, F.in_word // 2)
        tile = tile.permute(5, 0, 4, 2, 1, 3)
    return tile.reshape(strips.shape[1] * F.strip, BLOCK_K)


@triton.jit
def in_output_order(tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """A matrix whose rows are those of `load_tile`, with them in order."""
    if not F.by_rows:
        split = tile.reshape(F.in_word // 2, tile.shape[0] // F.strip, 2, 8, tile.shape[1])
        tile = split.permute(1, 3, 0, 2, 4).reshape(tile.shape)
    return tile


@triton.jit
def load_channel_scales(weight: tl.tuple, F: tl.constexpr, expert: tl.tensor, strips: tl.tensor) -> tl.tensor:
    """A column, in the outputs' order."""
    STRIP: tl.constexpr = F.strip
    scales = 1.0
    if F.channel_scales is not None:
        start = address(weight[1], F, "channel_scales", expert, strips, 0, tl.float32)
        scales = tl.load(start + tl.arange(0, STRIP)[None, None, :, None]).reshape(strips.shape[1] * STRIP, 1)
    return scales


@triton.jit
def _factors(
    weight: tl.tuple, F: tl.constexpr, expert: tl.tensor, strips: tl.tensor, groups: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The scales and the zero points of each of a word's outputs, shaped to broadcast against the words."""
    scales, zeros = (), ()
    if F.scales is not None:
        scales = scale_values(_load_fields(weight[1], F, "scales", expert, strips, groups, F.scale_bits), F, dtype)
    if F.zeros is not None:
        zeros = zero_values(_load_fields(weight[2], F, "zeros", expert, strips, groups, 16 // F.in_word)[0], F, dtype)
    return scales, zeros


@triton.jit
def _load_fields(
    tensor: tl.tensor,
    F: tl.constexpr,
    NAME: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    groups: tl.tensor,
    FIELD_BITS: tl.constexpr,
) -> tl.tuple:
    """The fields of the outputs in each of a strip's 8 words, as int32. Triton does not pipeline narrower loads."""
    BITS: tl.constexpr = FIELD_BITS * F.in_word
    start = address(tensor, F, NAME, expert, strips, groups, tl.int64 if BITS >= 64 else tl.int32)
    places = tl.arange(0, 8)[None, None, None, :]
    words: tl.tuple = ()
    if BITS == 16:
        anywhere = address(tensor, F, NAME, expert, strips, 0, tl.int32)
        words = (tl.load(start + places // 2) >> _as_if_loaded(places % 2 * 16, anywhere, strips),)
    elif BITS == 32:
        words = (tl.load(start + places),)
    else:
        for INDEX in tl.static_range(BITS // 64):
            pair = tl.load(start + places * (BITS // 64) + INDEX)
            words += (pair.to(tl.int32), (pair >> 32).to(tl.int32))
    return [word[:, :, :, None, :, None] for word in words]


@triton.jit
def _as_if_loaded(values: tl.tensor, pointers: tl.tensor, strips: tl.tensor) -> tl.tensor:
    """The values, as what a load gives where it reads nothing."""
    return tl.load(pointers + values, strips < 0, values)


@triton.jit
def _factors_across(
    weight: tl.tuple, F: tl.constexpr, expert: tl.tensor, strips: tl.tensor, spans: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """As `_factors`, where the outputs of a strip share them and each input has its own."""
    groups, inputs = strips * F.strip // F.group, spans + tl.arange(0, 16)[None, None, None, :]
    IN_WORD: tl.constexpr = F.in_word
    STORED: tl.constexpr = tl.float32 if F.kind == "int8" else tl.float16 if F.scale_kind == "float16" else tl.bfloat16
    scale = tl.load(address(weight[1], F, "scales", expert, 0, groups, STORED) + inputs)
    zeros = ()
    if F.zeros is not None:
        words = tl.load(address(weight[2], F, "zeros", expert, 0, groups, tl.int32) + inputs // 8)
        anywhere = address(weight[2], F, "zeros", expert, 0, groups, tl.int32)
        zeros = (
            zero_values(
                words >> _as_if_loaded(tl.arange(0, 16)[None, None, None, :] % 8 * 4, anywhere, strips), F, dtype
            )[0][:, :, :, None, None, :],
        ) * IN_WORD
    return (scale[:, :, :, None, None, :],) * IN_WORD, zeros
