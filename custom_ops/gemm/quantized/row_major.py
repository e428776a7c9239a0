"""Tiles of a weight that lies row by row for the 8-bit tensor cores, decoded for 16-bit activations."""

import triton
import triton.language as tl

from opweld.custom_ops.common.fp8 import decode_e4m3, rebias_pair, widen_pair_ptx
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as
from opweld.fake_impls.quantize import SCALE_BLOCK

_BLOCK = tl.constexpr(SCALE_BLOCK)


@triton.constexpr_function
def _assembly(bfloat: bool) -> str:
    """Four codes into two pairs. The product is an fma with -0, since sm_80 has no other in bfloat16."""
    fma = f"fma.rn.{'bf16x2' if bfloat else 'f16x2'}"
    pairs = (f"{widen_pair_ptx('b', '$2', 2 * at, 2 * at + 1, bfloat)}; {fma} ${at}, b, c, d" for at in range(2))
    return f"{{ .reg .b32 a, b, c, d; mov.b32 c, {rebias_pair(bfloat)}; mov.b32 d, 0x80008000; {'; '.join(pairs)}; }}"


@triton.jit
def _plainly_widened(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return decode_e4m3(codes, tl.float32).to(dtype)


@interpreted_as(_plainly_widened)
@triton.jit
def _widened(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:
        values = _plainly_widened(codes, dtype)
    else:
        PTX: tl.constexpr = _assembly(dtype != tl.float16)
        values = tl.inline_asm_elementwise(
            PTX, "=&r,=&r,r", [codes], tl.float16 if dtype == tl.float16 else tl.bfloat16, is_pure=True, pack=4
        )
    return values


@triton.jit
def load_rows_of_codes(
    weight: tl.tuple,
    F: tl.constexpr,
    expert: tl.tensor,
    strips: tl.tensor,
    start_k: tl.tensor,
    dtype: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The codes' values [SLICES, BLOCK_N, BLOCK_K], and their blocks' scales [SLICES, BLOCK_N, 1] or 1."""
    STRIP: tl.constexpr = F.strip
    BLOCK_N: tl.constexpr = strips.shape[1] * STRIP
    expert, rows = tl.cast(expert, tl.int64), tl.arange(0, STRIP)[None, None, :, None]
    starts = weight[0].to(tl.pointer_type(tl.int8)) + (expert * F.codes.expert + strips.to(tl.int64) * F.codes.strip)
    starts = (starts + rows * (F.codes.strip // STRIP)).reshape(1, BLOCK_N, 1)
    starts = tl.multiple_of(starts, (16, 16, 16))  # Forgotten in the reshape, and the codes would come byte by byte.
    firsts = tl.arange(0, SLICES)[:, None, None] * BLOCK_K
    offs_k = firsts + tl.arange(0, BLOCK_K)[None, None, :]
    # A weight is read once, and must not push the activations out of the caches.
    if EVEN_K:
        codes = tl.load(starts + offs_k + start_k, eviction_policy="evict_first")
    else:
        codes = tl.load(
            starts + offs_k + start_k, start_k + offs_k < F.codes.strip // STRIP, 0, eviction_policy="evict_first"
        )
    scales = 1.0
    if F.scales is not None:
        blocks = expert * (F.scales.expert // 4) + (strips * STRIP + rows) // _BLOCK * (F.scales.strip // 4)
        pointers = (weight[1].to(tl.pointer_type(tl.float32)) + blocks).reshape(1, BLOCK_N, 1)
        scales = tl.load(pointers + tl.minimum(start_k + firsts, F.inputs - 1) // _BLOCK)
    return _widened(codes, dtype) if F.kind == "fp8" else codes.to(tl.float32).to(dtype), scales
