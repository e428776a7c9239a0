"""Hypothesis writes each pattern in many spellings, and spoils some. Whatever is fused, the results must be eager's."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.custom_ops.drawing import seeded
from tests.graph_passes.fuzz import blocks, decoding, moe
from tests.graph_passes.fuzz.writer import Writer
from tests.graph_passes.harness import Recorder, assert_close, assert_same_behaviour, observe

PATTERNS = [
    *(blocks.rms_norm, blocks.layer_norm, blocks.gated_norm, blocks.glu, blocks.rope, blocks.rope_by_parts),
    *(blocks.attention, blocks.cross_entropy, blocks.embedding, blocks.hyper_mix),
    *(moe.router, moe.grouped_router, moe.batched_experts, moe.grouped_experts, moe.dense_experts),
    *(decoding.linear, decoding.gated_linear, decoding.cache, decoding.conv, decoding.conv_with_history),
    *(decoding.delta_gates, decoding.delta_rule),
]


class Unspecified(Exception):
    """torch allows the program more than one result."""


class Referee(TorchFunctionMode):
    """Watches an eager call for near ties, and for writes whose indices repeat or stray."""

    def __init__(self, precision):
        super().__init__()
        self.margin = 4 * torch.finfo(precision).eps

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        result = func(*args, **(kwargs or {}))
        if name == "topk":
            for axis in (-1, 0) if result.values.shape[:-1] != given[0].shape[:-1] else (-1,):
                best = given[0].detach().float().sort(axis, descending=True).values.movedim(axis, 0)[: given[1] + 1]
                if (best[:-1] - best[1:] <= self.margin * best[1:].abs().clamp(max=1)).any():
                    raise Unspecified
        elif name.startswith(("index_copy", "index_put")):
            (index, *_) = [leaf for leaf in tree_leaves(given[1:]) if torch.is_tensor(leaf)]
            if (index % result.shape[0] if "put" in name else index).unique().numel() < index.numel():
                raise Unspecified
        elif "grouped_mm" in name and (given[2][-1] != len(given[0]) or given[2].diff().lt(0).any()):
            raise Unspecified
        return result


def is_defined(program, arguments, precision):
    """Whether eager gives one finite result, that its rounding does not swamp.

    On the CPU, since a bad index would end a GPU's context.
    """
    try:
        with Referee(precision):
            seen = observe(program, arguments)
        wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments]
        for rough, fine in zip(seen, observe(program, wide), strict=True):
            assert_close(rough, [ours.to(eagers.dtype) for ours, eagers in zip(fine, rough, strict=True)], precision)
    except (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError, Unspecified):
        return False
    return all(tensor.isfinite().all() for tensor in (*seen[0], *seen[2]))


def define(source, device):
    names = {"torch": torch, "F": F, "device": device}
    exec(source, names)
    return names["program"]


def try_program(pattern, pick, device, note, spoilings):
    """Returns whether the program was one that eager can run."""
    write = Writer(pick)
    ops, source = pattern(write), write.source(spoilings)
    note(f"{source}# {write.dtype}, grad={write.grad}, dynamic={write.dynamic}, {write.sizes}")
    precision = torch.bfloat16 if "bfloat16" in source else torch.float16 if "autocast" in source else write.dtype
    precision = max(precision, write.dtype, key=lambda dtype: torch.finfo(dtype).eps)

    def arguments(device, longer):
        torch.manual_seed(0)
        return write.arguments(device, longer)

    lengths = [0, 2] if write.dynamic else [0]
    if not all(is_defined(define(source, "cpu"), arguments("cpu", longer), precision) for longer in lengths):
        return False
    program, recorder = define(source, device), Recorder(functionalize=False)
    torch.compiler.reset()
    compiled = torch.compile(program, backend=recorder, fullgraph=True, dynamic=write.dynamic)
    for longer in lengths:
        assert_same_behaviour(compiled, program, arguments(device, longer), precision=precision)
    assert spoilings or any(map(recorder.calls, ops)), f"not fused: {recorder.fused}, {recorder.reasons}"
    return True


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("spoilt", [False, True], ids=["spelling", "spoilt"])
def test_written_programs_behave_as_in_eager(pattern, spoilt, device):
    def check(data):
        def pick(*options):
            return options[data.draw(st.sampled_from(range(len(options))))]

        hypothesis.assume(try_program(pattern, pick, device, hypothesis.note, pick(1, 1, 2) if spoilt else 0))

    seeded(f"{pattern.__name__} {spoilt}", 8 if spoilt else 4, check)
