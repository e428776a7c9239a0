"""Hypothesis writes each pattern in many spellings, and spoils some. Whatever is fused, the results must be eager's."""

from functools import partial

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.custom_ops.drawing import seeded
from tests.graph_passes.fuzz import blocks, decoding, masks, moe, sparse, training
from tests.graph_passes.fuzz.extremes import try_extremes, try_stray_indices
from tests.graph_passes.fuzz.referee import is_defined
from tests.graph_passes.fuzz.writer import Writer
from tests.graph_passes.harness import Recorder, assert_same_behaviour, observe

PATTERNS = [
    *(blocks.rms_norm, blocks.layer_norm, blocks.gated_norm, blocks.glu, blocks.rope, blocks.rope_by_parts),
    *(blocks.modulated_norm, blocks.qk_norm, blocks.filled_rope),
    *(blocks.attention, blocks.sdpa, blocks.cross_entropy, blocks.embedding, blocks.hyper_mix),
    *masks.PATTERNS,
    *(decoding.latent_attention, sparse.indexer, sparse.listed_attention),
    *training.PATTERNS,
    *(moe.router, moe.softmax_of_the_best, moe.given_experts, moe.grouped_router),
    *(moe.batched_experts, moe.grouped_experts, moe.dense_experts),
    *(decoding.linear, decoding.gated_linear, decoding.cache, decoding.conv, decoding.conv_with_history),
    *(decoding.delta_gates, decoding.delta_rule, decoding.linear_epilogue, decoding.unused_rows),
]


def define(source, device):
    names = {"torch": torch, "F": F, "device": device}
    exec(source, names)
    return names["program"]


def eager_refuses(program, arguments):
    """A GPU's kernels ask more than a CPU's. SDPA's keep their output for backward, and want whole rows of a mask."""
    try:
        observe(program, arguments)
    except torch.AcceleratorError:
        raise
    except RuntimeError:
        return True
    return False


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
    if device != "cpu" and any(eager_refuses(define(source, device), arguments(device, each)) for each in lengths):
        return False
    program, recorder = define(source, device), Recorder(functionalize=False)
    torch.compiler.reset()
    compiled = torch.compile(program, backend=recorder, fullgraph=True, dynamic=write.dynamic)
    for longer in lengths:
        assert_same_behaviour(compiled, program, arguments(device, longer), precision=precision)
    assert spoilings or any(map(recorder.calls, ops)), f"not fused: {recorder.fused}, {recorder.reasons}"

    named = dict(zip(write.inputs, arguments("cpu", 0), strict=True))
    attends = pattern in (
        blocks.attention,
        blocks.sdpa,
        decoding.latent_attention,
        sparse.listed_attention,
        *masks.PATTERNS,
    )
    leeway = {"skips_work": attends or pattern in (moe.dense_experts, decoding.delta_rule), "coarse_gradients": attends}
    try_extremes(compiled, partial(define, source), named, device, precision, source, **leeway)
    # A graph that raises within a `with` block never leaves it, which would change the mode of later tests.
    if device == "cpu" and "with " not in source:
        try_stray_indices(compiled, program, named, precision, source)
    return True


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("spoilt", [False, True], ids=["spelling", "spoilt"])
def test_written_programs_behave_as_in_eager(pattern, spoilt, device):
    def check(data):
        def pick(*options):
            return options[data.draw(st.sampled_from(range(len(options))))]

        hypothesis.assume(try_program(pattern, pick, device, hypothesis.note, pick(1, 1, 2) if spoilt else 0))

    seeded(f"{pattern.__name__} {spoilt}", 8 if spoilt else 4, check)
