"""Test and benchmark cases of the lightning indexer. Samples are small integers, so that their scores are exact."""

from functools import partial

import torch
from torch import Tensor

from opweld.custom_ops.attention.indexer import ops, reference
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal


def _integers(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype, lowest: int = -3) -> Tensor:
    values = draw.integers(shape, lowest, 3).float()
    return draw.lay_out(values.to(torch.float8_e4m3fn).view(dtype) if dtype == torch.uint8 else values.to(dtype))


def _sample(quantized: bool, draw: Draw) -> Arguments:
    dtype = draw.choice(torch.uint8, torch.int8) if quantized else draw.dtype
    (heads, size), q_len = draw.choice((3, 24), (64, 128), (66, 16)), draw.choice(1, 4, 0)
    is_packed, page = draw.choice(False, True), draw.choice(None, 64, 24)
    tokens, rows = (2 * q_len,) if is_packed else (2, q_len), (2, 70, 1) if page is None else (5, page, 1)
    totals = draw.lay_out(torch.tensor([q_len // 2, 2 * q_len]))
    arguments: Arguments = {
        "query": _integers(draw, (*tokens, heads, size), dtype),
        "key": _integers(draw, (*rows, size), dtype),
        "weights": _integers(draw, (*tokens, heads), draw.dtype),
        "actual_seq_lengths_query": totals if is_packed else draw.choice(None, draw.integers((2,), 0, 5)),
        "actual_seq_lengths_key": draw.choice(draw.integers((2,), 0, 300), None),
        "block_table": None if page is None else draw.integers((2, 2), -1, 5),
        "sparse_count": draw.choice(8, 1, 33),
        "sparse_mode": draw.choice(3, 0),
        "cmp_ratio": draw.choice(4, 1),
        "cmp_counts": draw.choice(None, None, draw.integers(tokens, -1, 80)),
    }
    if quantized:
        arguments["query_dequant_scale"] = _integers(draw, (*tokens, heads), draw.dtype, 0)
        arguments["key_dequant_scale"] = _integers(draw, rows, draw.dtype, 0)
    return arguments


def _topk_sample(draw: Draw) -> Arguments:
    (heads, size), tokens = draw.choice((3, 24), (64, 128), (66, 16)), draw.choice((2, 5), (2, 1), (1, 0))
    keys = draw.choice(150, 33)
    mask_shape = draw.choice((*tokens, keys), (tokens[0], 1, keys), (1, tokens[1], keys))
    return {
        "query": _integers(draw, (*tokens, heads, size), draw.dtype),
        "key": _integers(draw, (tokens[0], keys, size), draw.dtype),
        "weights": _integers(draw, (*tokens, heads), draw.dtype),
        "k": draw.choice(8, 1, 33, 0),
        "starts": draw.choice(draw.integers(tokens, -9, keys + 1), None),
        "ends": draw.choice(draw.integers(tokens, -1, keys + 9), None),
        "mask": draw.choice(draw.lay_out(draw.floats(mask_shape) > 0), _integers(draw, mask_shape, draw.dtype), None),
    }


def _plan_sample(draw: Draw) -> Arguments:
    return {
        "actual_seq_lengths_key": draw.integers((3,), 0, draw.choice(200_000, 50)),
        "num_tokens": draw.choice(3, 6, 600),
        "actual_seq_lengths_query": draw.choice(None, draw.lay_out(torch.tensor([1, 1, 3]))),
        "cmp_ratio": draw.choice(4, 1),
    }


def _rows_sample(draw: Draw) -> Arguments:
    size, hadamard = draw.choice((128, True), (24, False))
    x = draw.floats((draw.choice(3, 0), 2, size), scale=draw.choice(1.0, 1e-3, 0.0))
    return {"x": x, "dtype": draw.choice(torch.uint8, torch.int8), "hadamard": hadamard}


def _epilog_sample(draw: Draw) -> Arguments:
    arguments = _rows_sample(draw)
    count, _, size = arguments["x"].shape
    return {
        "key": _integers(draw, (2, 4, 1, size), arguments.pop("dtype")),
        "key_dequant_scale": draw.floats((2, 4, 1), draw.choice(torch.float32, torch.float16)),
        "slot_mapping": draw.lay_out(torch.tensor([[5, -1], [0, 8], [7, 2]])[:count]),
        **arguments,
    }


def _workload(
    dtype: torch.dtype, q_len: int, lengths: list[int], device: torch.device, planned: bool = False
) -> Arguments:
    batch, pages = len(lengths), max(lengths) // 256
    arguments: Arguments = {
        "query": normal(device, batch, q_len, 64, 128),
        "key": normal(device, batch * pages, 64, 1, 128),
        "weights": torch.randn(batch, q_len, 64, device=device),
        "actual_seq_lengths_key": torch.tensor(lengths, dtype=torch.int32, device=device),
        "block_table": torch.randperm(batch * pages, dtype=torch.int32, device=device).view(batch, pages),
        "sparse_count": 512,
        "cmp_ratio": 4,
    }
    if dtype != torch.bfloat16:
        for name in ("query", "key"):
            arguments[name], arguments[f"{name}_dequant_scale"] = reference.indexer_quantize(arguments[name], dtype)
    if planned:
        arguments["metadata"] = reference.quant_lightning_indexer_metadata(**_plan_workload(device))
    return arguments


def _cost(arguments: Arguments) -> Cost:
    query = arguments["query"]
    behind = torch.arange(query.shape[1], device=query.device)
    visible = (arguments["actual_seq_lengths_key"][:, None] - behind) // arguments["cmp_ratio"]
    key_bytes = int(visible[:, 0].sum()) * query[0, 0, 0].nbytes
    return Cost(bytes_of(query, arguments["weights"]) + key_bytes, 2 * int(visible.sum()) * query[0, 0].numel())


def _topk_workload(tokens: int, device: torch.device) -> Arguments:
    """A prompt of DeepSeek-V3.2."""
    return {
        "query": normal(device, 1, tokens, 64, 128),
        "key": normal(device, 1, tokens, 128),
        "weights": torch.randn(1, tokens, 64, device=device),
        "k": 2048,
        "ends": torch.arange(1, tokens + 1, device=device)[None],
    }


def _topk_cost(arguments: Arguments) -> Cost:
    query, ends = arguments["query"], arguments["ends"]
    results = 8 * ends.numel() * arguments["k"]
    return Cost(bytes_of(*arguments.values()) + results, 2 * int(ends.sum()) * query[0, 0].numel())


def _plan_workload(device: torch.device) -> Arguments:
    lengths = torch.tensor(_RAGGED, dtype=torch.int32, device=device)
    return {"actual_seq_lengths_key": lengths, "num_tokens": len(_RAGGED), "cmp_ratio": 4}


def _rows_workload(device: torch.device) -> Arguments:
    return {"x": normal(device, 4096, 64, 128), "dtype": torch.float8_e4m3fn, "hadamard": True}


def _epilog_workload(device: torch.device) -> Arguments:
    return {
        "x": normal(device, 2048, 128),
        "key": torch.zeros(32, 64, 1, 128, dtype=torch.uint8, device=device),
        "key_dequant_scale": torch.zeros(32, 64, 1, device=device),
        "slot_mapping": torch.randperm(2048, device=device),
        "hadamard": True,
    }


_RAGGED = [131_072] + [1024] * 63
_PLAIN = {"prefill-4096x32768": partial(_workload, torch.bfloat16, 4096, [131_072])}
_QUANTIZED = {
    "prefill-4096x32768-fp8": partial(_workload, torch.float8_e4m3fn, 4096, [131_072]),
    "prefill-4096x32768-int8": partial(_workload, torch.int8, 4096, [131_072]),
    "decode-128x8192": partial(_workload, torch.float8_e4m3fn, 1, [32_768] * 128),
    "decode-ragged": partial(_workload, torch.float8_e4m3fn, 1, _RAGGED),
    "decode-ragged-planned": partial(_workload, torch.float8_e4m3fn, 1, _RAGGED, planned=True),
}

CASES = (
    OpCase.of(ops.lightning_indexer, partial(_sample, False), _PLAIN, measure=_cost),
    OpCase.of(ops.indexer_topk, _topk_sample, {"prefill-4096": partial(_topk_workload, 4096)}, measure=_topk_cost),
    OpCase.of(ops.quant_lightning_indexer, partial(_sample, True), _QUANTIZED, measure=_cost),
    OpCase.of(ops.quant_lightning_indexer_metadata, _plan_sample, {"ragged-64": _plan_workload}),
    OpCase.of(ops.indexer_quantize, _rows_sample, {"4096x64x128": _rows_workload}, stored=("dtype",)),
    OpCase.of(
        ops.indexer_compress_epilog, _epilog_sample, {"2048x128": _epilog_workload}, stored=("key_dequant_scale",)
    ),
)
