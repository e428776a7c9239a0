"""Steps of continuous batching: sequences end to end, each of which continues from its slot of a pool."""

import collections
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.linear_attention import varlen_cases
from opweld.custom_ops.linear_attention.delta import config
from opweld.custom_ops.linear_attention.delta.reference import LONG_SEQUENCE
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import assert_meets_contract, poisoned_allocations
from opweld.testing.extremes import Extreme, assert_withstands
from tests.custom_ops.compiling import compile_offline, resources_of
from tests.custom_ops.offline.delta import conv_step, rule_step

UNIT = {"use_qk_l2norm_in_kernel": True}


class Conv:
    name = "causal_conv1d_update"

    def __init__(self, device, dtype=torch.bfloat16, taps=4, columns=4):
        self.device, self.dtype, self.columns = device, dtype, columns
        self.settings = {"weight": torch.randn(24, taps).to(device), "bias": torch.randn(24).to(device)}

    def tokens(self, length):
        return [torch.randn(1, length, 24).to(self.device, self.dtype)]

    def states(self, slots):
        return torch.randn(slots, 24, self.columns).to(self.device, self.dtype)

    def update(self, tokens, pool, **step):
        return opweld.causal_conv1d_update(tokens[0].mT, pool, **self.settings, **step).mT

    def alone(self, tokens, state, is_long):
        out = opweld.causal_conv1d(tokens[0].mT, history=state, **self.settings)
        return out.mT, torch.cat([state, tokens[0].mT], 2)[..., tokens[0].shape[1] :]


class Rule:
    name = "gated_delta_update"

    def __init__(self, device, dtype=torch.float32, sizes=(16, 12)):
        self.device, self.dtype, self.sizes = device, dtype, sizes

    def tokens(self, length):
        q, k = torch.randn(2, 1, length, 1, self.sizes[0]).to(self.device, self.dtype)
        v, (g, beta) = torch.randn(1, length, 1, self.sizes[1]), torch.randn(2, 1, length, 1).to(self.device)
        return [q, k, v.to(q), F.logsigmoid(g) / 16, beta.sigmoid()]

    def states(self, slots):
        return torch.randn(slots, 1, *self.sizes).to(self.device)

    def update(self, tokens, pool, **step):
        return opweld.recurrent_gated_delta_rule(*tokens, initial_state=pool, **UNIT, **step)[0]

    def alone(self, tokens, state, is_long):
        rule = opweld.chunk_gated_delta_rule if is_long else opweld.recurrent_gated_delta_rule
        return rule(*tokens, initial_state=state, output_final_state=True, **UNIT)


BOTH = pytest.mark.parametrize("make", [Conv, Rule])


def assert_each_is_as_if_alone(op, lengths, slots, padding=(0, 0), spoilt=()):
    """The padding and the sequences in `spoilt` hold NaN. A slot on each side of the pool shows a stray write."""
    bounds = list(itertools.accumulate(lengths, initial=padding[0]))
    spans = [slice(*span) for span in itertools.pairwise(bounds)]
    T, size = bounds[-1] + padding[1], len(lengths)
    tokens, guarded = op.tokens(T), op.states(size + 2)
    for x, span in itertools.product(tokens, [slice(bounds[0]), slice(bounds[-1], T), *(spans[i] for i in spoilt)]):
        x[:, span] = torch.nan
    expected = guarded.clone()
    step = {"cu_seqlens": bounds, "state_indices": slots}
    with poisoned_allocations():
        out = op.update(tokens, guarded[1:-1], **{name: torch.tensor(x, device=op.device) for name, x in step.items()})

    expected_out = torch.zeros_like(out)
    for span, length, slot in zip(spans, lengths, slots, strict=True):
        if length:
            state = expected[slot + 1, None] if 0 <= slot < size else torch.zeros_like(expected[:1])
            is_long = length >= LONG_SEQUENCE and size < T
            expected_out[:, span], state[:] = op.alone([x[:, span] for x in tokens], state, is_long)
    # On a GPU, the rule's kernels for varlen sequences are compiled apart, and may order their sums differently.
    is_exact = isinstance(op, Conv) or not out.is_cuda
    bound = 0 if is_exact else max(4 * torch.finfo(op.dtype).eps, 1e-5)
    torch.testing.assert_close((out, guarded), (expected_out, expected), rtol=bound, atol=bound, equal_nan=True)


STEPS = {
    "decode": ([1, 1, 1, 0, 0], [2, 0, 4, -1, -1], (0, 2)),
    "mixed": ([1, 2, 70, 1, 32, 0], [3, 0, 5, 1, 2, -1], (0, 21)),
    "just short and just long": ([31, 33], [1, 0], (0, 0)),
    "padding before": ([3, 40], [0, 1], (11, 1)),
    "slots out of range": ([1, 33, 2, 32], [-1, 4, 2**32, -(2**32)], (0, 0)),
    "an empty sequence names a slot in use": ([0, 2, 0, 33, 0], [1, 1, 2, 2, 1], (0, 0)),
    "one has all the tokens of a decode step": ([0] * 17 + [34] + [0] * 16, [*range(34)], (0, 0)),
    "nothing but padding": ([0, 0], [0, 1], (0, 40)),
}


@BOTH
@pytest.mark.parametrize("step", STEPS)
def test_each_sequence_is_as_if_alone(step, make, device):
    assert_each_is_as_if_alone(make(device), *STEPS[step])


@BOTH
def test_a_nan_stays_in_its_sequence(make, device):
    assert_each_is_as_if_alone(make(device), [1, 33, 1, 34, 35, 2], [*range(6)], spoilt=[0, 2, 4])


@pytest.mark.parametrize(("taps", "columns"), [(1, 0), (1, 2), (4, 3), (8, 7), (4, 20)])
def test_every_shape_of_history(taps, columns, device):
    assert_each_is_as_if_alone(Conv(device, taps=taps, columns=columns), [1, 2, 7, 25], [3, 1, 0, 2], (0, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_sequences_that_start_anywhere_share_lanes_and_no_chunks(dtype, device, monkeypatch):
    monkeypatch.setattr(config, "LISTED_SEQUENCES", 2)
    monkeypatch.setattr(config, "scan_lanes", lambda *sizes: 2)
    assert_each_is_as_if_alone(Rule(device, dtype, (64, 64)), [32, 65, 1, 32, 129, 32], [5, 4, 3, 2, 1, 0], (31, 0))


@BOTH
def test_bounds_out_of_range_are_clamped(make, device):
    op = make(device)
    tokens, pool, slots = op.tokens(40), op.states(3), torch.arange(3, device=device)
    results = []
    for bounds in ([0, 2, 40, 40], [-(2**40), 2, 2**32 + 5, 2**40]):
        states = pool.clone()
        out = op.update(tokens, states, state_indices=slots, cu_seqlens=torch.tensor(bounds, device=device))
        results.append((out, states))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@BOTH
def test_bounds_that_descend_write_only_to_their_slots(make, device):
    op, slots = make(device), torch.tensor([0, 1, 2, 3, 4], device=device)
    guarded, bounds = op.states(7), torch.tensor([3, 40, 0, 40, -9, 36], device=device)
    before = guarded.clone()
    op.update(op.tokens(40), guarded[1:-1], state_indices=slots, cu_seqlens=bounds)
    assert (guarded != before).flatten(1).any(1).tolist() == [False, True, False, True, False, True, False]


@BOTH
@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"steps": [1, 1]}, "steps is given, but must be None with cu_seqlens"),
        ({"state_indices": [0]}, r"state_indices is of shape \[1\], but must be of shape \[2\]"),
        ({"cu_seqlens": []}, "cu_seqlens is empty"),
    ],
)
def test_bad_input(step, message, make):
    op, step = make("cpu"), {"cu_seqlens": [0, 1, 3], "state_indices": [0, 1]} | step
    with pytest.raises(ValueError, match=message):
        op.update(op.tokens(3), op.states(2), **{name: torch.tensor(x, dtype=torch.int32) for name, x in step.items()})


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "g", "beta"])
def test_token_by_token_a_nan_goes_no_further_than_in_torch(spoilt, device):
    """The op's exemption is for its chunks alone."""
    op, case = Rule(device), dataclasses.replace(CASES["gated_delta_update"], exemptions=())
    call = dict(zip(("q", "k", "v", "g", "beta"), op.tokens(4), strict=True)) | {"states": op.states(1)} | UNIT
    call[spoilt][0, 2].view(-1)[0] = torch.nan
    assert_withstands(case, Extreme("NaN", [spoilt], call, op.dtype, lambda salt: call))


@pytest.fixture
def launches_on_hopper(monkeypatch):
    def record(name, arguments):
        launches = []
        with monkeypatch.context() as patch, mock.patch.object(devices, "stand_in", devices.H100):
            patch.setenv("TRITON_INTERPRET", "1")
            with intercepted_launches(launches.append):
                CASES[name].op(**arguments)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        return launches

    return record


@pytest.mark.no_device
@pytest.mark.parametrize(("name", "make", "variants"), [(Conv.name, conv_step, 3), (Rule.name, rule_step, 1)])
def test_a_decode_step_is_one_launch_and_no_size_compiles_anew(name, make, variants, launches_on_hopper):
    backend, seen = make_backend(GPUTarget("cuda", 90, 32)), collections.defaultdict(set)
    for T, S in itertools.product((1, 2, 7, 16, 33, 64, 500, 512, 8704), (1, 3, 16, 17, 512)):
        launches = launches_on_hopper(name, make(T, S))
        assert len(launches) == 1 or T > S
        for kernel, _, _, arguments in launches:
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            seen[kernel].add(repr(bind(**arguments)[1:]))
    assert max(map(len, seen.values())) == variants


@pytest.mark.no_device
def test_sequences_of_one_token_get_no_chunks_and_no_programs_of_the_scan(launches_on_hopper):
    def sizes(num_seqs):
        _, solve, _, scan = launches_on_hopper(Rule.name, rule_step(2048, num_seqs))
        return solve.programs, solve.arguments["A"][0].shape, scan.programs

    assert sizes(64) == sizes(1024)


@pytest.mark.no_device
def test_the_scan_of_a_pool_keeps_to_its_registers(launches_on_hopper):
    kernel, _, _, arguments = launches_on_hopper(Rule.name, rule_step(1024, 512))[-1]
    compiled = compile_offline(kernel, 90, arguments)
    # Triton 3.9 spills one address, outside the loop over chunks.
    assert "wgmma" in compiled.asm["ptx"] and resources_of(compiled).spilled_bytes <= 8


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [*config.WARPGROUP_SIZES, (20, 7), (96, 192), (256, 64)], ids=str)
def test_every_tile_is_compiled_correctly(sizes, dtype, monkeypatch):
    monkeypatch.setattr(config, "scan_lanes", lambda *sizes: 2)
    assert_each_is_as_if_alone(Rule("cuda", dtype, sizes), [1, 333, 32, 5, 200, 64], [5, 4, 3, 2, 1, 0], (0, 7))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [Conv.name, Rule.name])
def test_a_step_of_a_model(name):
    """More sequences are long than there are lanes."""
    case, cuda, lengths = CASES[name], torch.device("cuda"), [1] * 20 + [700, 0, 9] + [40] * 20
    (make,) = {make.func for workload, make in case.workloads.items() if workload in varlen_cases.WORKLOADS}
    assert_meets_contract(case, make(lengths, cuda))


@pytest.mark.gpu
@BOTH
def test_a_cuda_graph_replays_on_other_lengths(make):
    op = make("cuda")
    tokens, pool = op.tokens(200), op.states(4)
    step = {"cu_seqlens": torch.zeros(5, dtype=torch.int32).cuda(), "state_indices": torch.arange(4).cuda()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = op.update(tokens, pool, **step)
    for bounds in ([0, 1, 2, 3, 200], [0, 70, 140, 141, 141], [0, 1, 2, 3, 4]):
        step["cu_seqlens"].copy_(torch.tensor(bounds))
        expected = op.update(tokens, states := pool.clone(), **step)
        graph.replay()
        assert torch.equal(out, expected) and torch.equal(pool, states)
