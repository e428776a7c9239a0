"""Reading a tile of a cache as planes: with n planes, plane `i` holds channels `i`, `i + n`, `i + 2n` and so on.

Quantised rows are read as 16-bit words, and a plane is one code of each word. Decoding it is then elementwise, which
lets Triton copy the words to shared memory ahead of time and unpack them in the registers that a product reads. Putting
the channels in order would send every decoded value through shared memory. Plain rows are one plane.

A `place` is (pages, head, slots, filled, readable). Planes are [keys, channels] if its slots are a column, and
[channels, keys] if they are a row.
"""

import triton
import triton.language as tl

from opweld.custom_ops.attention.kv_cache.unpack import decode, raw_fp8
from opweld.custom_ops.common.tiles import address_3d, address_4d


@triton.constexpr_function
def plane_count(kind: str) -> int:
    return {"plain": 1, "int8": 2, "fp8": 2, "int4": 4}[kind]


@triton.constexpr_function
def stays_raw(kind: str, dtype: tl.dtype) -> bool:
    """Whether planes are `raw_fp8`. A row has one scale, which the scores can take, given bfloat16's range."""
    return kind == "fp8" and dtype == tl.bfloat16


@triton.jit
def load_row_scales(side: tl.tuple, place: tl.tuple) -> tl.tensor:
    """Of raw planes, in the shape of the place's slots."""
    pages, head, slots, filled, _ = place
    return tl.load(address_3d(side[1], pages, head, slots), filled, 0.0)


@triton.jit
def load_planes(
    side: tl.tuple,
    place: tl.tuple,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    WHOLE_SCALE: tl.constexpr = False,
) -> tl.tuple:
    """Keys that are not `filled` give zeros. Every code is finite, so a scale of 0 is enough for that."""
    rows, scales = side
    pages, head, slots, filled, readable = place
    WIDTH: tl.constexpr = SIZE_PADDED // plane_count(KIND)
    KEY_AXIS: tl.constexpr = 1 if slots.shape[0] == 1 else 0
    offs_d = tl.arange(0, WIDTH).expand_dims(KEY_AXIS)
    if KIND == "plain":
        inside = filled if SIZE == SIZE_PADDED else filled & (offs_d < SIZE)
        planes: tl.tuple = (tl.load(address_4d(rows, pages, head, slots, offs_d), inside, 0.0),)
    else:
        if ALIGNED:
            words = tl.load(address_3d(rows, pages, head, slots).to(tl.pointer_type(tl.int16)) + offs_d, readable, 0)
        else:
            low = address_4d(rows, pages, head, slots, 2 * offs_d)
            words = tl.load(low, readable, 0).to(tl.int16) & 255 | tl.load(low + rows[4], readable, 0).to(tl.int16) << 8
        planes = ()
        if stays_raw(KIND, dtype):
            planes = raw_fp8(words, 0), raw_fp8(words, 1)
        else:
            groups = tl.arange(0, GROUPS).expand_dims(KEY_AXIS)
            factors = tl.load(address_4d(scales, pages, head, slots, groups), filled, 0.0)
            if KEY_AXIS == 0:
                factors = factors[:, :, None].broadcast_to(slots.shape[0], GROUPS, WIDTH // GROUPS)
            else:
                factors = factors[:, None, :].broadcast_to(GROUPS, WIDTH // GROUPS, slots.shape[1])
            for INDEX in tl.static_range(plane_count(KIND)):
                planes += (decode(words, factors.reshape(words.shape), dtype, INDEX, KIND, WHOLE_SCALE),)
    return planes


@triton.jit
def split_planes(x: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The planes of a [rows, channels] tile, to meet those of keys. No format has keys of four planes."""
    return (x,) if KIND == "plain" else x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def join_planes(planes: tl.tuple) -> tl.tensor:
    """The [rows, channels] tile that has these planes."""
    if len(planes) == 4:
        planes = (tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    return planes[0] if len(planes) == 1 else tl.interleave(planes[0], planes[1])
