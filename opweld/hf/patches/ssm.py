"""Mamba-2's scan and its decode step, as models call them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opweld.fake_impls.ssm import MAX_STATE_SIZE
from opweld.hf.patches.loop import Call, Draw, Loop

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_HEADS, _GROUPS, _HEAD_SIZE, _STATE_SIZE = 4, 2, 3, 5


class _Mamba2(Loop):
    kind = "ssm"

    def __init__(self) -> None:
        self.spellings = {"hidden_states": "x"}

    def misfit(self, call: Call) -> str | None:
        x, B, C = call["x"], call["B"], call["C"]
        if not x.dtype == B.dtype == C.dtype:
            return "its x, B and C differ in dtype"
        if x.dtype not in _DTYPES:
            return f"there is no {x.dtype} kernel"
        return "its state is too large for the kernel" if B.shape[-1] > MAX_STATE_SIZE else None


class ChunkScan(_Mamba2):
    name, state = "Mamba-2's scan", "initial_states"
    operands = ("x", "dt", "A", "B", "C")

    def __init__(self) -> None:
        super().__init__()
        self.settings = {
            **dict.fromkeys(("D", "dt_bias", "initial_states")),
            "chunk_size": 8,
            "dt_softplus": False,
            "dt_limit": (0.0, math.inf),
            "return_final_states": False,
        }

    def probes(self, draw: Draw) -> Iterator[Call]:
        def tokens(length: int, dtype: torch.dtype = torch.float32) -> Call:
            x, dt = draw(2, length, _HEADS, _HEAD_SIZE) - 0.5, draw(2, length, _HEADS) - 0.25
            B, C = ((draw(2, length, _GROUPS, _STATE_SIZE) - 0.5).to(dtype) for _ in "BC")
            return {"x": x.to(dtype), "dt": dt.to(dtype), "A": -draw(_HEADS), "B": B, "C": C}

        steps = {"D": draw(_HEADS), "dt_bias": draw(_HEADS) - 0.5, "dt_softplus": True, "dt_limit": (0.6, 0.9)}
        resumed = {"initial_states": draw(2, _HEADS, _HEAD_SIZE, _STATE_SIZE), "return_final_states": True}
        yield tokens(19)
        yield tokens(19) | steps | resumed | {"chunk_size": 4}
        yield tokens(2, torch.bfloat16) | steps | resumed

    def run(self, call: Call) -> Any:
        """mamba_ssm keeps packed sequences apart by `seq_idx` alone."""
        settings = (call["D"], call["dt_bias"], call["initial_states"], call["seq_idx"], None, *_steps(call))
        y, states = torch.ops.opweld.ssm_chunk_scan(*_tokens(call), *settings, call["return_final_states"])
        return (y.float(), states) if call["return_final_states"] else y.float()

    def run_by_cache(self, call: Call) -> Any:
        y = call["initial_states"].scan(*_tokens(call), call["D"], call["dt_bias"], *_steps(call)).float()
        return (y, None) if call["return_final_states"] else y


class StateUpdate(_Mamba2):
    name, state = "Mamba-2's decode step", "state"
    operands = ("x", "dt", "A", "B", "C", "state")

    def __init__(self) -> None:
        super().__init__()
        self.settings = {**dict.fromkeys(("D", "z", "dt_bias")), "dt_softplus": False}

    def probes(self, draw: Draw) -> Iterator[Call]:
        shape = (2, _HEADS, _HEAD_SIZE)

        def token(dtype: torch.dtype = torch.float32) -> Call:
            B, C = ((draw(2, _GROUPS, _STATE_SIZE) - 0.5).to(dtype) for _ in "BC")
            x, dt, A = (draw(*shape) - 0.5).to(dtype), draw(*shape).to(dtype), -draw(*shape[1:], _STATE_SIZE)
            return {"x": x, "dt": dt, "A": A, "B": B, "C": C, "state": draw(*shape, _STATE_SIZE)}

        yield token()
        for dtype in (torch.float32, torch.bfloat16):
            D, dt_bias, z = (draw(*sizes).to(dtype) for sizes in (shape[1:], shape[1:], shape))
            yield token(dtype) | {"D": D, "z": z, "dt_bias": dt_bias, "dt_softplus": True}

    def misfit(self, call: Call) -> str | None:
        tensors = [call[name] for name in (*self.operands, "D", "z", "dt_bias") if call[name] is not None]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return "a step in place has no gradient"
        return super().misfit(call)

    def run(self, call: Call) -> Tensor:
        names = (*self.operands, "D", "z", "dt_bias", "dt_softplus")
        return torch.ops.opweld.selective_state_update(*(call[name] for name in names))

    def run_by_cache(self, call: Call) -> Any:
        raise ValueError("opweld: a cache that keeps Mamba-2's states itself takes only steps of several tokens")


def _tokens(call: Call) -> tuple[Tensor, ...]:
    """The model scans in float32, and its states and results may lie outside float16's range."""
    x, B, C = (call[name].float() if call[name].dtype == torch.float16 else call[name] for name in "xBC")
    return x, call["dt"], call["A"], B, C


def _steps(call: Call) -> tuple[bool, float, float | None]:
    least, most = call["dt_limit"]
    return call["dt_softplus"], least, None if most == math.inf else most


LOOPS = (ChunkScan(), StateUpdate())
