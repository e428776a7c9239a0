"""The gated delta rule, as models call it: with a decay for each head, or for each key channel (KDA)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opweld.fake_impls.delta import MAX_KEY_CHANNELS
from opweld.hf.patches.loop import Call, Draw, Loop

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_CHUNK = 64


class DeltaRule(Loop):
    """A chunked function and a recurrent one compute the same. The rewrite chooses the op by the number of tokens."""

    kind, name, state = "gated_delta", "the gated delta rule", "initial_state"
    operands = ("q", "k", "v", "g", "beta")

    def __init__(self, per_channel: bool) -> None:
        self.per_channel = per_channel
        self.spellings = {"query": "q", "key": "k", "value": "v"}
        self.settings = {
            "initial_state": None,
            "output_final_state": False,
            "use_qk_l2norm_in_kernel": False,
            "chunk_size": _CHUNK,
        }

    def probes(self, draw: Draw) -> Iterator[Call]:
        def tokens(length: int, dtype: torch.dtype = torch.float32) -> Call:
            q, k, v = ((draw(1, length, 2, channels) - 0.5).to(dtype) for channels in (4, 4, 6))
            g = draw(*k.shape[: 4 if self.per_channel else 3]) * -0.2
            return {"q": q, "k": k, "v": v, "g": g, "beta": draw(1, length, 2).to(dtype)}

        resumed = {"initial_state": draw(1, 2, 4, 6), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        yield tokens(_CHUNK + 3)
        yield tokens(_CHUNK + 3) | resumed | {"chunk_size": _CHUNK // 4}
        yield tokens(2, torch.bfloat16) | resumed | {"chunk_size": 2}

    def misfit(self, call: Call) -> str | None:
        q, k, v = call["q"], call["k"], call["v"]
        if not q.dtype == k.dtype == v.dtype:
            return "its query, key and value differ in dtype"
        if call["g"].shape != (*v.shape[:3], k.shape[3])[: 4 if self.per_channel else 3]:
            return "its decays have another shape than those that were tried"
        if q.dtype not in _DTYPES:
            return f"there is no {q.dtype} kernel"
        return "its keys have too many channels for the kernel" if k.shape[-1] > MAX_KEY_CHANNELS else None

    def run(self, call: Call) -> tuple[Tensor, Tensor | None]:
        wants_state = call["output_final_state"]
        settings = (call["initial_state"], wants_state, call["use_qk_l2norm_in_kernel"], call["cu_seqlens"])
        out, state = torch.ops.opweld.chunk_gated_delta_rule(*(call[name] for name in self.operands), None, *settings)
        return out, state if wants_state else None

    def run_by_cache(self, call: Call) -> tuple[Tensor, Tensor]:
        out, _ = call["initial_state"].attend(*(call[name] for name in self.operands), call["use_qk_l2norm_in_kernel"])
        # The cache has kept the state and ignores this one, but a model may cast it on the way.
        return out, out.new_empty(0, dtype=torch.float32)


LOOPS = (DeltaRule(per_channel=False), DeltaRule(per_channel=True))
