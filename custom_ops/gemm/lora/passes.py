"""One pass over an activation for all its thin products, and the sums of the parts that it leaves.

Memory bounds these products. Every pass is cut along the dimension that it sums over, so that it fills the GPU, and the
parts are added in a fixed order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opweld.custom_ops.common.dropout import drop_below, is_kept, load_words
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tensor_cores import accumulate, awaited
from opweld.custom_ops.common.tiles import address_2d
from opweld.custom_ops.gemm.lora import config
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.fake_impls.checks import empty

_SUM_ROWS, _SUM_COLUMNS = tl.constexpr(config.SUM_ROWS), tl.constexpr(config.SUM_COLUMNS)
_TERMS = tl.constexpr(config.TERMS)


@triton.jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    """Cut off, and not rounded, so that a finite value stays finite."""
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _terms_of(factor: tl.tensor, dtype: tl.constexpr, ARITHMETIC: tl.constexpr) -> tl.tuple:
    """The smallest first."""
    if ARITHMETIC == "split":
        high = _leading_bits(factor)
        rest = tl.where(factor == high, 0.0, factor - high)
        middle = _leading_bits(rest)
        terms: tl.tuple = ((rest - middle).to(dtype), middle.to(dtype), high.to(dtype))
    else:
        terms = (factor.to(dtype if ARITHMETIC == "plain" else tl.float32),)
    return terms


@triton.jit
def _multiply(tile: tl.tensor, terms: tl.tuple, acc: tl.tensor, ARITHMETIC: tl.constexpr) -> tl.tensor:
    if ARITHMETIC == "split":  # The tensor cores cut their sums off, so a long one is kept outside them.
        acc = tl.fma(tl.dot(tile, terms[2], tl.dot(tile, terms[1], tl.dot(tile, terms[0]))), 1.0, acc)
    elif ARITHMETIC == "plain":
        acc = awaited(tl.dot(tile, terms[0], acc))
    else:
        acc = accumulate(tile.to(tl.float32), terms[0], ARITHMETIC, acc)
    return acc


@triton.jit
def _load_resident(
    resident: tl.tuple,
    offs_own: tl.tensor,
    num_own: tl.tensor,
    first_r: tl.tensor,
    dtype: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """A split factor has four columns for each of its own, with its terms, so that a tile is read once for them all.

    Triton 3.6 cannot always compile a product with joined tensors, so each column is loaded four times.
    """
    ARITHMETIC: tl.constexpr = T.arithmetic
    COPIES: tl.constexpr = 4 if ARITHMETIC == "split" else 1
    columns = tl.arange(0, COPIES * T.block_rank)[None, :]
    offs_r, term = first_r + columns // COPIES, columns % COPIES
    inside = (offs_own < num_own)[:, None] & (offs_r < T.ranks[0]) & (term < _TERMS)
    terms = _terms_of(tl.load(address_2d(resident, offs_own[:, None], offs_r), inside, 0.0), dtype, ARITHMETIC)
    return tl.where(term == 0, terms[0], tl.where(term == 1, terms[1], terms[2])) if COPIES > 1 else terms[0]


@triton.jit
def _multiply_resident(tile: tl.tensor, kept: tl.tensor, ARITHMETIC: tl.constexpr) -> tl.tensor:
    if ARITHMETIC == "split":
        even, odd = tl.dot(tile, kept).reshape(tile.shape[0], kept.shape[1] // 2, 2).split()
        small, large = (even + odd).reshape(tile.shape[0], kept.shape[1] // 4, 2).split()
        part = small + large
    else:
        part = _multiply(tile, (kept,), tl.zeros((tile.shape[0], kept.shape[1]), tl.float32), ARITHMETIC)
    return part


@triton.jit(do_not_specialize=["M", "splits", "drop_below"])
def thin_products(
    along: tl.tensor,
    across: tl.tensor,
    z: tl.tuple,
    streamed: tl.tuple,
    resident: tl.tuple,
    noise: tl.tensor,
    drop_below: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    T: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """z is [own, walk], and T a `config.Pass`.

    `along` [splits, adapters, own, rank] gets `z @ streamed[i]`, and `across` [blocks of own, walk, rank] gets
    `z.T @ resident`.
    """
    ADAPTERS: tl.constexpr = len(streamed)
    RANK_BLOCKS: tl.constexpr = (T.padded_rank + T.block_rank - 1) // T.block_rank
    ARITHMETIC: tl.constexpr = T.arithmetic
    DTYPE: tl.constexpr = z[0].dtype.element_ty
    num_own, length = (M, N) if T.owns_rows else (N, M)
    own_blocks, pid = tl.cdiv(num_own, T.block_own), tl.program_id(0) // RANK_BLOCKS
    own_block, split = pid % own_blocks, pid // own_blocks
    offs_own = own_block * T.block_own + tl.arange(0, T.block_own)
    first_r = tl.program_id(0) % RANK_BLOCKS * T.block_rank
    offs_r = first_r + tl.arange(0, T.block_rank)[None, :]
    steps = tl.cdiv(tl.cdiv(length, T.block_walk), splits)
    gdc_wait_and_launch(USE_GDC)

    if resident is not None:
        kept = _load_resident(resident, offs_own, num_own, first_r, DTYPE, T)
    accs = (tl.full([T.block_own, T.block_rank], 0.0, tl.float32),) * ADAPTERS
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(length, T.block_walk))):
        offs = step * T.block_walk + tl.arange(0, T.block_walk)
        is_real = (offs_own < num_own)[:, None] & (offs < length)[None, :]
        tile = tl.load(address_2d(z, offs_own[:, None], offs[None, :]), is_real, 0.0)
        earlier, accs = accs, ()
        for INDEX in tl.static_range(ADAPTERS):
            is_given = (offs < length)[:, None] & (offs_r < T.ranks[INDEX])
            factor = tl.load(address_2d(streamed[INDEX], offs[:, None], offs_r), is_given, 0.0)
            seen = tile
            if noise is not None:
                of_rows = noise + INDEX * (tl.cast(M, tl.int64) + N)
                own_words = load_words(of_rows + (0 if T.owns_rows else M), offs_own, num_own)
                words = load_words(of_rows + (M if T.owns_rows else 0), offs, length)
                seen = tl.where(is_kept(own_words, words, drop_below), tile, 0.0).to(DTYPE)
            accs += (_multiply(seen, _terms_of(factor, DTYPE, ARITHMETIC), earlier[INDEX], ARITHMETIC),)
        if resident is not None:
            part = _multiply_resident(tile.T, kept, ARITHMETIC)
            lines = own_block.to(tl.int64) * length + offs[:, None]
            tl.store(across + lines * T.padded_rank + offs_r, part, (offs < length)[:, None] & (offs_r < T.padded_rank))

    for INDEX in tl.static_range(ADAPTERS):
        owned = (split * ADAPTERS + INDEX).to(tl.int64) * num_own + offs_own[:, None]
        tl.store(
            along + owned * T.padded_rank + offs_r,
            accs[INDEX],
            (offs_own < num_own)[:, None] & (offs_r < T.padded_rank),
        )


@dataclass(frozen=True)
class _Sums:
    """For each target. None stands for the kernel's own argument, which varies with the number of tokens."""

    rows: tuple[int | None, ...]
    splits: tuple[int | None, ...]
    widths: tuple[int, ...]
    starts: tuple[int, ...]
    ranks: tuple[int, ...]
    periods: tuple[int, ...]
    remainders: tuple[int | None, ...]


@triton.jit(do_not_specialize=["M", "splits"])
def sum_parts(
    targets: tl.tuple,
    sources: tl.tuple,
    scales: tl.tuple,
    M: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    """The targets' tiles lie end to end."""
    pid = tl.program_id(0)
    gdc_wait_and_launch(USE_GDC)
    for JOB in tl.static_range(len(targets)):
        rows, across = M if S.rows[JOB] is None else S.rows[JOB], (S.widths[JOB] + _SUM_COLUMNS - 1) // _SUM_COLUMNS
        tiles = (rows + _SUM_ROWS - 1) // _SUM_ROWS * across
        if (pid >= 0) & (pid < tiles):
            offs_m = pid // across * _SUM_ROWS + tl.arange(0, _SUM_ROWS)[:, None]
            offs_n = pid % across * _SUM_COLUMNS + tl.arange(0, _SUM_COLUMNS)[None, :]
            offs_r = offs_n - S.starts[JOB]
            inside = (offs_m < rows) & (offs_r >= 0)
            if S.remainders[JOB] is not None:
                term, offs_r = offs_r // S.periods[JOB], offs_r % S.periods[JOB]
                inside &= term < _TERMS
            inside &= offs_r < S.ranks[JOB]
            pointers = sources[JOB][0] + offs_m.to(tl.int64) * sources[JOB][2] + offs_r.to(tl.int64) * sources[JOB][3]
            acc = tl.zeros((_SUM_ROWS, _SUM_COLUMNS), tl.float32)
            for split in tl.range(splits if S.splits[JOB] is None else S.splits[JOB], loop_unroll_factor=8):
                acc += tl.load(pointers + tl.cast(split, tl.int64) * sources[JOB][1], inside, 0.0).to(tl.float32)
            acc *= scales[JOB]
            if S.remainders[JOB] is not None:
                rounded = acc.to(targets[JOB][0].dtype.element_ty).to(tl.float32)
                acc = tl.where(term == S.remainders[JOB], acc - rounded, acc)
            tl.store(address_2d(targets[JOB], offs_m, offs_n), acc, (offs_m < rows) & (offs_n < S.widths[JOB]))
        pid -= tiles


class Sum(NamedTuple):
    """`target[:, start : start + rank] = scale * parts.sum(0)`, with zeros in the other columns."""

    target: Tensor
    parts: Tensor | None
    """None leaves only zeros."""
    scale: float = 1.0
    start: int = 0
    by_token: bool = False
    """Whether it has a row for each token."""
    period: int = 0
    remainder: int | None = None
    """The sum then stands three times, a `period` apart, and this one holds what rounding took from the others."""


def add_up(sums: Sequence[Sum], splits_vary: bool = False) -> None:
    """One launch for them all. It also serves to cast and to pad, as a sum of one part."""
    parts = [each.target[None] if each.parts is None else each.parts for each in sums]
    plan = _Sums(
        tuple(None if each.by_token else len(each.target) for each in sums),
        tuple(None if splits_vary else len(each) for each in parts),
        tuple(each.target.shape[1] for each in sums),
        tuple(each.start for each in sums),
        tuple(0 if each.parts is None else min(each.parts.shape[2], each.target.shape[1]) for each in sums),
        tuple(each.period for each in sums),
        tuple(each.remainder for each in sums),
    )
    shapes, device = [each.target.shape for each in sums], sums[0].target.device
    launch(
        sum_parts,
        sum(ceil_div(rows, config.SUM_ROWS) * ceil_div(width, config.SUM_COLUMNS) for rows, width in shapes),
        device,
        targets=tuple(strided(each.target) for each in sums),
        sources=tuple((each, *each.stride()) for each in parts),
        scales=tuple(float(each.scale) for each in sums),
        M=max((len(each.target) for each in sums if each.by_token), default=0),
        splits=len(parts[0]),
        S=plan,
        **pdl_options(device_info(device)),
    )


def multiply(
    z: Tensor,
    factors: Sequence[Tensor],
    low: Tensor,
    owns_rows: bool,
    noise: Tensor | None = None,
    dropout_p: float = 0.0,
    resident: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The parts of each `z @ factor`, or without `owns_rows` of each `z.T @ factor` and of `z @ resident`.

    They have the rank and the accuracy of `low`.
    """
    gpu, (M, N), rank = device_info(z.device), z.shape, low.shape[-1]
    ranks, arithmetic = tuple(factor.shape[1] for factor in factors), config.arithmetic_for(z.dtype, low.dtype)
    tiles = config.pass_tiles(gpu, ranks, rank, M, owns_rows, arithmetic, resident is not None)
    splits, own = config.splits_of(gpu, tiles, M, N), M if owns_rows else N
    along, blocks = empty(z, (splits, len(factors), own, rank), torch.float32), ceil_div(own, tiles.block_own)
    across = None if resident is None else empty(z, (blocks, M, rank), torch.float32)
    launch(
        thin_products,
        blocks * splits * ceil_div(rank, tiles.block_rank),
        z.device,
        along=along,
        across=across,
        z=strided(z if owns_rows else z.transpose(0, 1)),
        streamed=tuple(map(strided, factors)),
        resident=strided(resident),
        noise=noise.contiguous() if dropout_p and noise is not None else None,
        drop_below=drop_below(dropout_p) if dropout_p else None,
        M=M,
        N=N,
        splits=splits,
        T=tiles,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **pdl_options(gpu),
    )
    return along, across
