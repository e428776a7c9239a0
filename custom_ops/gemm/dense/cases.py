"""Test and benchmark cases of the dense products. The layers are those of Llama 3.1 8B and 70B."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense import ops
from opweld.custom_ops.layers.glu.cases import sample_gating
from opweld.custom_ops.layers.norm.cases import sample_input_norm
from opweld.custom_ops.runtime.case import Arguments, Cost, Draw, OpCase, bytes_of, normal
from opweld.fake_impls.elementwise import FUNCTIONS

SQUARES = (2048, 4096, 8192, 16384)
TOKENS = 4096
HIDDEN, KEYS, WIDTH = 4096, 1024, 14336
SWIGLU_OUTPUTS, SWIGLU_INPUTS = 17408, 5120
PREFILL_ROWS = (128, 1024, 4096, 16384)
# Outputs and inputs.
LAYERS = {
    "8b-qkv": (6144, 4096),
    "8b-up": (14336, 4096),
    "8b-down": (4096, 14336),
    "70b-qkv": (10240, 8192),
    "70b-up": (28672, 8192),
    "70b-down": (8192, 28672),
}
_GEMV_LAYERS = {"8b-out": (4096, 4096)} | {name: LAYERS[name] for name in ("8b-up", "8b-down")}


def _sample_operand(draw: Draw, *shape: int, scale: float = 1.0) -> Tensor:
    if len(shape) > 1 and draw.choice(False, True):
        return draw.floats((*shape[:-2], shape[-1], shape[-2]), scale=scale).mT
    return draw.floats(shape, scale=scale)


def _sample_matmul(draw: Draw) -> Arguments:
    M, K, N = draw.choice((40, 72, 56), (1, 72, 8), (5, 70, 9), (67, 37, 1), (0, 8, 8), (3, 0, 5))
    batch, other_batch = draw.choice(((), ()), ((2,), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (2,)))
    if (batch, other_batch, M) == ((), (), 40):
        K = draw.choice(K, 1000)  # Deep enough to be split.
    left = draw.choice(*[(*batch, M, K)] * 3, (K,))
    right = draw.choice(*[(*other_batch, K, N)] * 3, (K,))
    return {
        "input": _sample_operand(draw, *left),
        "other": _sample_operand(draw, *right, scale=max(K, 1) ** -0.5),
        "bias": draw.choice(None, draw.floats((N,))) if len(right) > 1 else None,
        # ReLU's slope jumps where a sum is near 0, so that one rounding can outweigh a whole gradient's error.
        "activation": draw.choice(None, draw.choice(*(name for name in FUNCTIONS if name != "relu"))),
    }


class _Size(NamedTuple):
    M: int
    N: int
    K: int
    layout: str
    """A letter for each operand: "t" if it is transposed, as a layer's weight is, and "n" if not."""
    dtype: torch.dtype = torch.bfloat16


def _matmul_workload(device: torch.device, size: _Size) -> Arguments:
    M, N, K, layout, dtype = size

    def operand(letter: str, height: int, width: int, scale: float) -> Tensor:
        shape = (width, height) if letter == "t" else (height, width)
        values = torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)
        return values.T if letter == "t" else values

    return {"input": operand(layout[0], M, K, 1.0), "other": operand(layout[1], K, N, K**-0.5)}


def _matmul_cost(arguments: Arguments) -> Cost:
    input, other = arguments["input"], arguments["other"]
    results = input.shape[0] * other.shape[1]
    return Cost(bytes_of(input, other) + results * input.element_size(), 2 * results * input.shape[1])


_SIZES: dict[str, tuple[Any, ...]] = {
    **{f"gemm-{side}": (side, side, side, "nn") for side in SQUARES},
    **{f"gemm-{name}": (TOKENS, *layer, "nt") for name, layer in LAYERS.items()},
    **{f"tf32-{side}": (side, side, side, "nn", torch.float32) for side in SQUARES},
    **{f"tf32-{name}": (TOKENS, *LAYERS[name], "nt", torch.float32) for name in ("8b-up", "8b-down")},
    **{f"gemv-{name}-{layout}": (1, *layer, layout) for name, layer in _GEMV_LAYERS.items() for layout in ("nt", "nn")},
    **{f"rows{rows}-{layout}": (rows, *LAYERS["8b-up"], layout) for rows in (16, 128) for layout in ("nt", "nn")},
    **{f"layout-{layout}": (4096, 4096, 4096, layout) for layout in ("nt", "tn", "tt")},
    "fp16-4096": (4096, 4096, 4096, "nn", torch.float16),
    "fp32-4096": (4096, 4096, 4096, "nn", torch.float32),
    "split-512x65536": (512, 512, 65536, "tn"),
}


_ROWS = ((1, 1), (), (1,), (2, 3), (16,), (37,), (3, 50), (0,))


def _sample_input(draw: Draw) -> Arguments:
    rows, inputs = draw.choice(*_ROWS), draw.choice(256, 1, 70, 2100)
    return {"x": draw.floats((*rows, inputs)), **sample_input_norm(draw, inputs)}


def _sample_layer(draw: Draw, x: Tensor, prefix: str, outputs: int) -> Arguments:
    weight = draw.floats((outputs, x.shape[-1]), scale=x.shape[-1] ** -0.5)
    return {f"{prefix}weight": weight, f"{prefix}bias": draw.choice(None, draw.floats((outputs,)))}


def _sample_linear(draw: Draw) -> Arguments:
    arguments, outputs = _sample_input(draw), draw.choice(64, 1, 115, 0)
    residual = draw.choice(None, draw.floats((*arguments["x"].shape[:-1], outputs)))
    leading = [draw.choice(1, size) for size in arguments["x"].shape[:-1]]
    gate = draw.choice(None, draw.floats((*draw.choice(leading, []), outputs)))
    epilogue = {"activation": draw.choice(None, draw.choice(*FUNCTIONS)), "gate": gate}
    arguments |= _sample_promise(draw)
    return arguments | _sample_layer(draw, arguments["x"], "", outputs) | {"residual": residual} | epilogue


def _sample_promise(draw: Draw) -> Arguments:
    return {"constant_weights": draw.choice(False, True)}


def _sample_qkv(draw: Draw) -> Arguments:
    arguments = _sample_input(draw) | _sample_promise(draw)
    for prefix, outputs in zip(("q_", "k_", "v_"), draw.choice((64, 16, 16), (19, 0, 41), (5, 1)), strict=False):
        arguments |= _sample_layer(draw, arguments["x"], prefix, outputs)
    return arguments


def _sample_gate_up(draw: Draw) -> Arguments:
    arguments, outputs = _sample_input(draw), draw.choice(64, 1, 115)
    for prefix in ("gate_", "up_"):
        arguments |= _sample_layer(draw, arguments["x"], prefix, outputs)
    return arguments | sample_gating(draw) | _sample_promise(draw)


def _sample_swiglu(draw: Draw) -> Arguments:
    rows, (outputs, inputs) = (
        draw.choice((3,), (), (2, 35), (150,), (0,)),
        draw.choice((32, 64), (1, 1), (75, 136), (0, 8)),
    )
    return {"x": draw.floats((*rows, inputs)), "weight": draw.floats((2 * outputs, inputs), scale=inputs**-0.5)}


def _swiglu(device: torch.device, rows: int) -> Arguments:
    weight = normal(device, 2 * SWIGLU_OUTPUTS, SWIGLU_INPUTS, scale=SWIGLU_INPUTS**-0.5)
    return {"x": normal(device, rows, SWIGLU_INPUTS), "weight": weight}


def _swiglu_cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["weight"]
    return Cost(bytes_of(x, weight) + len(x) * len(weight), 2 * len(x) * weight.numel())


def _down(device: torch.device, rows: int) -> Arguments:
    weight = normal(device, HIDDEN, WIDTH, scale=WIDTH**-0.5)
    return {"x": normal(device, rows, WIDTH), "weight": weight, "residual": normal(device, rows, HIDDEN)}


def _after_norm(device: torch.device, rows: int, **outputs: int) -> Arguments:
    weights = {name: normal(device, count, HIDDEN, scale=HIDDEN**-0.5) for name, count in outputs.items()}
    return {"x": normal(device, rows, HIDDEN), **weights, "norm_weight": normal(device, HIDDEN), "eps": 1e-5}


def _prefill(device: torch.device, rows: int) -> Arguments:
    arguments = _after_norm(device, rows, gate_weight=WIDTH, up_weight=WIDTH)
    return {name: arguments[name] for name in ("x", "gate_weight", "up_weight")}


def _gate_up_cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["gate_weight"]
    return Cost(bytes_of(*arguments.values()) + len(x) * len(weight) * x.element_size(), 4 * len(x) * weight.numel())


def _with_epilogue(device: torch.device, M: int, N: int, K: int, activation: str | None) -> Arguments:
    """With a residual, if it has no activation."""
    layer = {"x": normal(device, M, K), "weight": normal(device, N, K, scale=K**-0.5), "bias": normal(device, N)}
    return layer | ({"activation": activation} if activation else {"residual": normal(device, M, N)})


# Of BERT-base, ViT-L and Flux.
EPILOGUES = {
    f"{activation or 'residual'}-{M}x{N}x{K}": partial(_with_epilogue, M=M, N=N, K=K, activation=activation)
    for M, N, K, activation in (
        (32768, 3072, 768, "gelu"),
        (25216, 4096, 1024, "gelu"),
        (4608, 12288, 3072, "gelu_tanh"),
        (25216, 1024, 4096, None),
    )
}


def _linear_cost(arguments: Arguments) -> Cost:
    x, weight = arguments["x"], arguments["weight"]
    read = bytes_of(*(value for value in arguments.values() if isinstance(value, Tensor)))
    return Cost(read + len(x) * len(weight) * x.element_size(), 2 * len(x) * weight.numel())


def _workloads(make: Callable[..., Arguments], **named: int) -> dict[str, Callable[[torch.device], Arguments]]:
    return {f"M{rows}": partial(make, rows=rows, **named) for rows in (1, 8, 32)}


CASES = (
    OpCase.of(
        ops.matmul,
        _sample_matmul,
        {name: partial(_matmul_workload, size=_Size(*size)) for name, size in _SIZES.items()},
        differentiable=("input", "other", "bias"),
        measure=_matmul_cost,
    ),
    OpCase.of(ops.fused_linear, _sample_linear, _workloads(_down) | EPILOGUES, measure=_linear_cost),
    OpCase.of(ops.fused_qkv, _sample_qkv, _workloads(_after_norm, q_weight=HIDDEN, k_weight=KEYS, v_weight=KEYS)),
    OpCase.of(
        ops.fused_gate_up,
        _sample_gate_up,
        _workloads(_after_norm, gate_weight=WIDTH, up_weight=WIDTH)
        | {f"T{rows}": partial(_prefill, rows=rows) for rows in PREFILL_ROWS},
        measure=_gate_up_cost,
    ),
    OpCase.of(
        ops.linear_swiglu,
        _sample_swiglu,
        {f"T{rows}": partial(_swiglu, rows=rows) for rows in (1, 16, 64, 256, 4096)},
        differentiable=("x", "weight"),
        measure=_swiglu_cost,
    ),
)
