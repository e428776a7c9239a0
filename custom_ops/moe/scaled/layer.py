"""Experts' products on 8-bit activations. TMA cannot gather, so the quantiser sorts the rows as it rounds them."""

from typing import NamedTuple

from torch import Tensor

from opweld.custom_ops.gemm.scaled.gemm import multiply, multiply_halves, parts_evenly
from opweld.custom_ops.gemm.scaled.operands import Groups, Layer, Output, Scaled
from opweld.custom_ops.layers.quantize.launchers import Pairs, quantize_rows
from opweld.custom_ops.moe.experts.grouped_gemm import SortedRows
from opweld.custom_ops.moe.experts.layer import Gate
from opweld.fake_impls.checks import empty
from opweld.fake_impls.quantize import empty_rows


class Projection(NamedTuple):
    layer: Layer
    format: str
    """Of its input."""
    static_scale: Tensor | None = None


def run_experts(
    results: Tensor, x: Tensor, topk_ids: Tensor, rows: SortedRows, first: Projection, second: Projection, gate: Gate
) -> None:
    assert rows.sorted_token_ids is not None
    pairs, groups = Pairs(rows.sorted_token_ids, topk_ids.shape[1], topk_ids), Groups(rows.schedule)
    tokens, shape = _rounded(x, first, pairs), (rows.M, second.layer.codes.shape[2])
    if second.format != "int8" and parts_evenly(first.layer) and not gate.interleaved:
        hidden = Scaled(*empty_rows(x, shape, "fp8-block128"))
        out = Output(hidden.codes, x.dtype, hidden.scales, second.static_scale)
        multiply_halves(out, tokens, first.layer, gate[:4], groups)
    else:
        multiply_halves(Output(wide := empty(x, shape)), tokens, first.layer, gate[:4], groups, gate.interleaved)
        hidden = _rounded(wide, second, pairs._replace(top_k=None))
    scatter = rows.sorted_token_ids if rows.scatters else None
    multiply([Output(results)], hidden, [second.layer], groups=groups._replace(scatter=scatter))


def _rounded(x: Tensor, projection: Projection, pairs: Pairs) -> Scaled:
    rows = empty_rows(x, (len(pairs.sorted_token_ids), x.shape[1]), projection.format)
    quantize_rows(rows, x, projection.format, projection.static_scale, pairs)
    return Scaled(*rows)


def scaled_group_gemm(
    out: Tensor,
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    scales: Tensor,
    sizes: Tensor,
    _: object,
    bias: Tensor | None,
) -> None:
    rows = SortedRows(sizes, len(x), None, cover_leftovers=True)
    multiply([Output(out)], Scaled(x, x_scales), [Layer(weight, scales, bias)], groups=Groups(rows.schedule))
