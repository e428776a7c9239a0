"""Test and benchmark cases of MLA after a shared prefix, and over pages."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch

from opweld.custom_ops.attention.flash.cases import SKIPS_HIDDEN_KEYS
from opweld.custom_ops.attention.typhoon import config, ops
from opweld.custom_ops.attention.typhoon.reference import expand_prefix
from opweld.custom_ops.runtime.case import (
    NOT_FINITE,
    Arguments,
    Cost,
    Draw,
    Exemption,
    OpCase,
    Waived,
    bytes_of,
    normal,
)
from opweld.custom_ops.runtime.launch import ceil_div

EXPANDED, LATENT = ("naive_k_cache", "naive_v_cache"), ("prefix_kv_cache", "prefix_pe_cache")


def _sample(draw: Draw) -> Arguments:
    batch, heads = draw.choice((2, 3), (3, 1), (1, 2), (0, 2))
    plain_size, rope_size, value_size, latent_size = draw.choice((32, 16, 32, 64), (128, 64, 128, 32), (5, 2, 9, 20))
    capacity, page_size = draw.choice(70, 64, 5, 0), 16
    weights = [draw.floats((heads, size, latent_size), scale=latent_size**-0.5) for size in (plain_size, value_size)]
    latent = [draw.floats((capacity, size)) for size in (latent_size, rope_size)]
    expanded = map(draw.lay_out, expand_prefix(*latent, *weights))
    prefix = dict(zip((*EXPANDED, *LATENT), (*expanded, *latent), strict=True))
    table = draw.choice(draw.integers((batch, 2), 0, 2), None)
    pages = batch if table is None else 3
    lengths = [draw.choice(capacity, capacity // 2, capacity + 9, -1), *(draw.choice(9, 30, 0) for _ in range(batch))]
    return {
        "q": draw.floats((batch, heads, plain_size + rope_size)),
        "absorb_kv_cache": draw.floats((pages, page_size, 1, latent_size)),
        "absorb_pe_cache": draw.floats((pages, page_size, 1, rope_size)),
        "wkv_b1": weights[0],
        "wkv_b2": weights[1],
        "kv_seqlens": draw.lay_out(torch.tensor(lengths, dtype=draw.choice(torch.int32, torch.int64))),
        "softmax_scale": draw.choice((plain_size + rope_size) ** -0.5, -0.1),
        "block_table": table,
        **prefix | dict.fromkeys(draw.choice(LATENT, LATENT, EXPANDED, ())),
    }


def _workload(device: torch.device, batch: int) -> Arguments:
    """DeepSeek-V3's sizes, with 16,384 shared tokens and 256 of each sequence's own."""
    heads, shared, own, page_size = 128, 16_384, 256, 128
    pages = batch * own // page_size
    wkv_b1, wkv_b2 = normal(device, heads, 256, 512, scale=512**-0.5).chunk(2, 1)
    latent = (normal(device, shared, 512), normal(device, shared, 64))
    return {
        "q": normal(device, batch, heads, 192),
        "absorb_kv_cache": normal(device, pages, page_size, 1, 512),
        "absorb_pe_cache": normal(device, pages, page_size, 1, 64),
        "wkv_b1": wkv_b1,
        "wkv_b2": wkv_b2,
        "kv_seqlens": torch.tensor([shared, *[own] * batch], dtype=torch.int32, device=device),
        "softmax_scale": 192**-0.5,
        "block_table": torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1),
        **dict(zip((*EXPANDED, *LATENT), (*expand_prefix(*latent, wkv_b1, wkv_b2), *latent), strict=True)),
    }


def _cost(arguments: Arguments) -> Cost:
    """Of the form that the call takes."""
    q, (shared, *own) = arguments["q"], arguments["kv_seqlens"].tolist()
    (batch, heads, head_size), (_, plain_size, latent_size) = q.shape, arguments["wkv_b1"].shape
    value_size, latent_pair = arguments["wkv_b2"].shape[1], 2 * latent_size + head_size - plain_size
    given = [form for form in (EXPANDED, LATENT) if arguments.get(form[0]) is not None]
    form = given[-1 if config.prefers_latent(batch) else 0]
    shared_pair = latent_pair if form is LATENT else head_size + value_size
    products = batch * (shared * shared_pair + (plain_size + value_size) * latent_size) + sum(own) * latent_pair
    read = map(arguments.get, ("q", *form, "absorb_kv_cache", "absorb_pe_cache", "wkv_b1", "wkv_b2"))
    return Cost(bytes_of(*read) + batch * heads * value_size * q.element_size(), 2 * heads * products)


def _sample_step(draw: Draw) -> Arguments:
    """Sequences at the same offset share their pages."""
    heads, (page_size, num_pages) = draw.choice(3, 1), draw.choice((16, 5), (5, 11), (8, 0))
    plain_size, rope_size, value_size, latent_size = draw.choice((32, 16, 32, 64), (5, 2, 9, 20))
    tokens, totals = draw.choice(
        (9, (0, 1, 2, 8)), (3, (0, 1, 2, 3)), (7, (1, 4, 4, 9)), (6, (-1, 5, 2, 6)), (2, (0,)), (0, (0, 0))
    )
    sequences, listed = len(totals) - 1, num_pages + 1
    return {
        "q": draw.floats((tokens, heads, plain_size + rope_size)),
        "kv_cache": draw.floats((num_pages, 1, page_size, latent_size)),
        "pe_cache": draw.floats((num_pages, 1, page_size, rope_size)),
        "wkv_b1": draw.floats((heads, plain_size, latent_size), scale=latent_size**-0.5),
        "wkv_b2": draw.floats((heads, value_size, latent_size), scale=latent_size**-0.5),
        "cu_seqlens_q": draw.lay_out(torch.tensor(totals, dtype=draw.choice(torch.int32, torch.int64))),
        "lengths": draw.integers((sequences,), -1, listed * page_size),
        "pages": draw.integers((listed,), *draw.choice((0, max(num_pages - 1, 0)), (-1, num_pages))),
        "page_offsets": draw.integers((sequences,), *draw.choice((0, 0), (-1, 1))),
        "softmax_scale": draw.choice((plain_size + rope_size) ** -0.5, -0.1),
        "max_expanded": draw.choice(150, 40, 0),
        "min_expanded_queries": draw.choice(3, 1),
        "prefix_pages": draw.choice(1, 0, 99),
    }


def _step(device: torch.device, sequences: Sequence[tuple[int, int]], prefix: int = 0, heads: int = 128) -> Arguments:
    """DeepSeek-V3's sizes. Each sequence is its number of queries and its length, of which all share `prefix`."""

    def totals(counts: Sequence[int]) -> torch.Tensor:
        return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)

    page_size, (counts, lengths) = 64, zip(*sequences, strict=True)
    shared, page_counts = prefix // page_size, [ceil_div(length, page_size) for length in lengths]
    own = [count - shared for count in page_counts]
    common, *parts = torch.randperm(shared + sum(own), dtype=torch.int32, device=device).split([shared, *own])
    wkv_b1, wkv_b2 = normal(device, heads, 256, 512, scale=512**-0.5).chunk(2, 1)
    return {
        "q": normal(device, sum(counts), heads, 192),
        "kv_cache": normal(device, shared + sum(own), 1, page_size, 512),
        "pe_cache": normal(device, shared + sum(own), 1, page_size, 64),
        "wkv_b1": wkv_b1,
        "wkv_b2": wkv_b2,
        "cu_seqlens_q": totals(counts),
        "lengths": totals(lengths).diff(),
        "pages": torch.cat([each for part in parts for each in (common, part)]),
        "page_offsets": totals(page_counts)[:-1],
        "softmax_scale": 192**-0.5,
        "max_expanded": sum(length for count, length in sequences if count > 1),
        "prefix_pages": shared,
    }


def _step_cost(arguments: Arguments) -> Cost:
    """The operations are those of attention on keys that are already expanded, whatever form the call takes."""
    q, counts, lengths = arguments["q"], arguments["cu_seqlens_q"].diff().long(), arguments["lengths"].long()
    pairs, value_size = int((counts * lengths - counts * (counts - 1) // 2).sum()), arguments["wkv_b2"].shape[1]
    written = q[..., 0].numel() * value_size * q.element_size()
    return Cost(bytes_of(*arguments.values()) + written, 2 * pairs * q.shape[1] * (q.shape[2] + value_size))


CASES = (
    OpCase.of(
        ops.typhoon_mla,
        _sample,
        {f"batch-{batch}": partial(_workload, batch=batch) for batch in (512, 64, 16)},
        measure=_cost,
        exemptions=(
            SKIPS_HIDDEN_KEYS,
            Exemption(
                Waived.ALL,
                f"{NOT_FINITE} in wkv_b2$",
                "The latent form multiplies the zeros of a sequence with no keys by it, and the reference does not.",
            ),
            Exemption(
                Waived.ALL,
                "values near float16's limit in .* naive_",
                "The expanded prefix overflows, and no longer equals the latent one that comes with it.",
                dtypes=(torch.float16,),
            ),
        ),
    ),
    OpCase.of(
        ops.paged_mla,
        _sample_step,
        {
            "decode-64x4096": partial(_step, sequences=[(1, 4096)] * 64),
            "prefill-4096": partial(_step, sequences=[(4096, 4096)], heads=32),
            "prefix-256": partial(_step, sequences=[(1, 16_640)] * 256, prefix=16_384),
            "prefix-64-h16": partial(_step, sequences=[(1, 16_640)] * 64, prefix=16_384, heads=16),
        },
        measure=_step_cost,
        exemptions=(
            SKIPS_HIDDEN_KEYS,
            Exemption(Waived.ALL, NOT_FINITE, "The two forms multiply in different orders, and spread it elsewhere."),
            Exemption(
                Waived.ALL,
                "values near float16's limit",
                "An expanded key overflows where an absorbed query does not, and the other way round.",
                dtypes=(torch.float16,),
            ),
        ),
    ),
)
