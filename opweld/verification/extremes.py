"""Extreme values, in a call whose sizes and strides stay as they were, so that no kernel is compiled for them."""

import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.verification.accuracy import assert_within, errors_of, results_of, three_results
from opweld.verification.drawing import Redraw, TensorDraw, describe
from opweld.verification.thresholds import held_at_the_limit, overflowing_with_a_product, rounding_decides_a_choice


def _rare(values: Tensor, one_in: int) -> Tensor:
    """Marks the largest value, and about one in `one_in` beside it."""
    return (values == values.max()) | ((values.abs() * 1e6).long() % one_in == 1)


def _constant_rows(values: Tensor) -> Tensor:
    return values[..., :1].expand_as(values) if values.dim() else values


def _peaking_at(peak: float, values: Tensor) -> Tensor:
    return values * (peak / values.abs().max().clamp(min=1e-9))


_NOT_FINITE: dict[str, Callable[[Tensor], Tensor]] = {
    "NaN": lambda values: values.masked_fill(_rare(values, 1000), torch.nan),
    "infinity": lambda values: values.masked_fill(_rare(values, 1000), torch.inf),
    "minus infinity": lambda values: values.masked_fill(_rare(values, 1000), -torch.inf),
}
KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": torch.zeros_like,
    "zero rows": lambda values: values.where(_constant_rows(values) > 0, 0),
    "constant rows": _constant_rows,
    "tiny values": lambda values: values * 1e-6,  # Subnormal in float16.
    "vanishing values": lambda values: values * 1e-25,  # Their squares are 0 in float32.
    "outliers": lambda values: values.where(~_rare(values, 100), values * 100),
    "large values": lambda values: _peaking_at(1000, values),
    "values near float16's limit": lambda values: _peaking_at(65_000, values),
    **_NOT_FINITE,
}

# What is not finite depends on the order of their operations: a reference multiplies a hidden value by 0, where a
# kernel skips it, and scales each code, where a kernel scales their sum. An infinite routing weight takes its sign from
# an expert's result, however near to 0 that is.
_ORDER_DECIDES = re.compile("attention|attn|mla|^quantized|^marlin|^fused_moe.*infinity in topk_weights")
# Attention's backward rebuilds the weights from a float32 log-sum-exp, and their mean gradient from the rounded output.
# Both roundings grow with the scores, where eager's do not. So these gradients need only be finite.
_COARSE_GRADIENTS = "(flash|varlen)_attention: (outliers|large values|values near)"
# Their triangular products hand NaN to a whole chunk, and to other tokens than eager's do. So where eager's output is
# not finite, any entry may be NaN. Those that are finite must still be right.
_SPREADING_OPS = ("chunk_gated_delta_rule",)
# Calls that are run, and not compared.
_BEYOND_THE_CONTRACT = (
    "kv_compress_epilog: NaN",  # It stores bfloat16 as bytes, and casts do not agree on a NaN's bits.
    ".*quantize.*: (NaN|.*infinity) in ((q_|k_|v_|gate_|up_)?weight|w13|w2)$",  # `QuantizedWeight` refuses these.
    "typhoon_mla: (NaN|.*infinity) in wkv_b2$",  # Only its latent form multiplies an empty sequence's zeros by this.
    "typhoon_mla: .* limit in .* naive_",  # The expanded prefix overflows, and no longer equals the latent one.
    "(flash|varlen)_attention: .* limit in v$",  # The scores' gradient is an operand of the tensor cores, in float16.
)


class Extreme(NamedTuple):
    kind: str
    changed: list[str]
    arguments: Arguments
    draw: TensorDraw
    position: int

    def __str__(self) -> str:
        return f"{self.kind} in {' and '.join(self.changed)}"


def extremes_of(case: OpCase, draw: TensorDraw, call: Arguments, kinds: Iterable[str] = KINDS) -> Iterator[Extreme]:
    """For each kind, the `call` that came of `draw`, with such values in one of its tensors."""
    for kind in kinds:
        # A sample draws tensors that it then leaves out, so several may have to be tried.
        for position in random.Random(f"{kind} {draw.answers}").sample(range(draw.floats_drawn), draw.floats_drawn):
            arguments = case.sample(Redraw(draw, position, KINDS[kind]))
            changed = [name for name, was in call.items() if torch.is_tensor(was) and not was.equal(arguments[name])]
            if changed and describe(arguments) == describe(call):
                yield Extreme(kind, changed, arguments, draw, position)
                break


def assert_withstands(case: OpCase, extreme: Extreme) -> None:
    if any(re.match(pattern, f"{case.name}: {extreme}") for pattern in _BEYOND_THE_CONTRACT):
        results_of(case.op, case, extreme.arguments, differentiate=True)
        return
    samples = [_comparable_results(case, extreme, extreme.arguments)]
    for name, (ours, _, exact) in samples[0].items():
        if name.startswith("gradient") and re.match(_COARSE_GRADIENTS, f"{case.name}: {extreme}"):
            assert ours.isfinite().equal(exact.isfinite()), f"{name}: non-finite values"
            continue
        # A few entries make up the error, and eager may be lucky in those. Then the same bound is put to more draws.
        for count in (1, 8, 48):
            for salt in range(len(samples), count):
                arguments = case.sample(Redraw(extreme.draw, extreme.position, KINDS[extreme.kind], salt))
                samples.append(_comparable_results(case, extreme, arguments))
            columns = zip(*(sample[name] for sample in samples[:count] if name in sample), strict=True)
            ours, eager, exact = map(torch.stack, columns)
            error, allowed = errors_of(name, ours, eager, exact, typical=_typical_size(exact))
            if not error > allowed:
                break
        assert_within(name, error, allowed)


def _comparable_results(case: OpCase, extreme: Extreme, arguments: Arguments) -> dict[str, tuple[Tensor, ...]]:
    """Ours, eager's and the exact results, with zeros wherever torch does not define them."""
    differentiate = extreme.kind not in _NOT_FINITE
    results = three_results(case, arguments, differentiate)
    if rounding_decides_a_choice(case, arguments, results):
        return {}
    spreads = case.name in _SPREADING_OPS and "output 0" in results and not results["output 0"][1].isfinite().all()
    barely_finite = overflowing_with_a_product(case, arguments, results, differentiate)

    def where_defined(name: str, ours: Tensor, eager: Tensor, exact: Tensor) -> tuple[Tensor, ...]:
        ours = held_at_the_limit(ours, exact)
        defined = eager.isfinite() & exact.to(eager.dtype).isfinite()
        if name in barely_finite:
            defined &= ~barely_finite[name]
        if spreads:
            defined &= ours.isfinite()
        elif not (extreme.kind in _NOT_FINITE and _ORDER_DECIDES.search(f"{case.name}: {extreme}")):
            defined |= ~eager.isfinite() & (eager == exact) | (eager.isnan() & exact.isnan())
        return tuple(result.masked_fill(~defined, 0) for result in (ours, eager, exact))

    return {name: where_defined(name, *three) for name, three in results.items()}


def _typical_size(exact: Tensor) -> float:
    return max(exact.double().nan_to_num(0, 0, 0).abs().median().item(), 1.0)
