"""Writing and reading the FP8 cache's rows, with no FP8 instruction, so that every GPU can."""

import triton
import triton.language as tl

from opweld.custom_ops.attention.sparse import fp8_reference as rule
from opweld.custom_ops.common.fp8 import decode_e4m3, encode_e4m3, rebias_pair, widen_pair_ptx
from opweld.custom_ops.common.pdl import gdc_wait_and_launch
from opweld.custom_ops.common.tiles import address_2d, address_4d
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as
from opweld.fake_impls import sparse as layout

GROUP, GROUPS = tl.constexpr(layout.FP8_GROUP), tl.constexpr(rule.GROUPS)
_CODES_AT, _SCALES_AT = tl.constexpr(layout.FP8_CODES_AT), tl.constexpr(layout.FP8_SCALES_AT)
_MIN_AMAX, _NAN_SCALE = tl.constexpr(rule.MIN_AMAX), tl.constexpr(rule.NAN_SCALE)

# Four codes in $2, times the scales in $3 and $4. sm_80 multiplies bfloat16 only in an fma.
_SCALE_PAIR = "{}; fma.rn.bf16x2 a, a, rebias, zero; fma.rn.bf16x2 {values}, a, {scales}, zero; "
_DECODE = tl.constexpr(
    f"{{ .reg .b32 a, rebias, zero, first; mov.b32 rebias, {rebias_pair(True)}; mov.b32 zero, 0x80008000; "
    + _SCALE_PAIR.format(widen_pair_ptx("a", "$2", 0, 1, True), values="first", scales="$3")
    + _SCALE_PAIR.format(widen_pair_ptx("a", "$2", 2, 3, True), values="$1", scales="$4")
    + "mov.b32 $0, first; }"
)


@triton.jit(do_not_specialize=["page_size", "num_pages"])
def write_rows(
    cache: tl.tuple,
    x: tl.tuple,
    slots: tl.tensor,
    page_size: tl.tensor,
    num_pages: tl.tensor,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    slot = tl.load(slots + tl.program_id(0))
    if (slot < 0) | (slot // page_size >= num_pages):
        return
    groups, offs_d = tl.arange(0, GROUPS + 1)[:, None], tl.arange(0, GROUP)[None, :]
    values = tl.load(address_2d(x, tl.program_id(0), groups * GROUP + offs_d)).to(tl.float32)
    # As integers, magnitudes keep their order and NaN is the greatest.
    amax = tl.max(tl.maximum(tl.abs(values), _MIN_AMAX, tl.PropagateNan.ALL).to(tl.int32, bitcast=True), 1)[:, None]
    # The largest code is 1.75 * 2^8, so a mantissa above 0.75 carries into the exponent.
    finite, scales = amax < 0x7F800000, (amax + 0x1FFFFF >> 23) - 8
    codes = tl.where(finite, encode_e4m3(values * (254 - scales << 23).to(tl.float32, bitcast=True)), 0)

    page, row = slot // page_size, slot % page_size
    tl.store(address_4d(cache, page, row, 0, groups * GROUP + _CODES_AT + offs_d), codes, groups < GROUPS)
    tl.store(
        address_4d(cache, page, row, 0, groups + _SCALES_AT), tl.where(finite, scales, _NAN_SCALE), groups < GROUPS
    )
    places = tl.arange(0, 2 * GROUP)
    rotary = tl.load(address_2d(x, tl.program_id(0), places // 2 + GROUPS * GROUP)).to(tl.bfloat16)
    tl.store(address_4d(cache, page, row, 0, places), rotary.to(tl.uint16, bitcast=True).to(tl.int32) >> places % 2 * 8)


@triton.jit
def load_encoded(rows: tl.tensor, present: tl.tensor, offs_d: tl.tensor) -> tl.tuple:
    """From a column of rows, and the channels of one group: each group's codes, the rotary channels and the scales."""
    encoded: tl.tuple = ()
    for INDEX in tl.static_range(GROUPS):
        encoded += (tl.load(rows + (_CODES_AT + INDEX * GROUP) + offs_d, present, 0),)
    rotary = tl.load(rows.to(tl.pointer_type(tl.bfloat16)) + offs_d, present, 0.0)
    return encoded + (rotary, tl.load((rows + _SCALES_AT).to(tl.pointer_type(tl.int64)), present, 0))  # noqa: RUF005


@triton.jit
def decode_group(encoded: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """In bfloat16. The rotary channels count as the last group."""
    values = encoded[INDEX]
    if INDEX < GROUPS:
        scales = ((encoded[GROUPS + 1] >> 8 * INDEX & 0xFF) << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
        values = _scaled(values, scales)
    return values


@triton.jit
def narrowed(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `fp8_reference.narrowed`."""
    if dtype == tl.float16:
        values = values.to(tl.float32)
        values = tl.where(tl.abs(values) == 65536.0, values * (65504 / 65536), values)
    return values.to(dtype)


@triton.jit
def _plain_scaled(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return (decode_e4m3(codes, tl.float32) * scales.to(tl.float32)).to(tl.bfloat16)


@interpreted_as(_plain_scaled)
@triton.jit
def _scaled(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_DECODE, "=r,=r,r,r,r", [codes, scales], tl.bfloat16, is_pure=True, pack=4)
