"""Paged attention against attention for one sequence at a time, and the ways in which it shares out its work."""

import contextlib
import itertools
import re
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import opweld
from opweld import KVCache
from opweld.custom_ops.attention.kv_cache.paged import launchers
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime import devices
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.fake_impls.kv_cache import FORMATS
from opweld.testing.accuracy import assert_accurate, assert_meets_contract, poisoned_allocations
from tests.custom_ops import gpus
from tests.custom_ops.attention.oracle import attend
from tests.custom_ops.attention.test_kv_cache import changed, contents, filled_with
from tests.custom_ops.compiling import compile_offline, report_on, resources_of
from tests.custom_ops.offline import paged as offline

CASE = CASES["paged_attention"]


@pytest.fixture(autouse=True)
def few_multiprocessors(monkeypatch):
    """On a GPU too, small steps then have workers with several sequences, and sequences with several workers."""
    monkeypatch.setattr(launchers, "device_info", lambda device: devices.device_info(device)._replace(num_sms=3))


def totals(counts, device):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


def step_of(sequences, device, format="16-bit", page_size=64, heads=(4, 1), padding=0, window_left=-1):
    """Sequences of (queries, length), written to shuffled pages as an engine would. What no query sees is NaN.

    Returns the op's arguments, and each sequence's stored keys and values from the first that is seen.
    """
    firsts = [0 if window_left < 0 else max(length - count - window_left, 0) for count, length in sequences]
    counts, lengths = zip(*sequences, strict=True)
    dropped = torch.tensor(firsts, device=device) // page_size
    listed = [-(-length // page_size) - first // page_size for first, length in zip(firsts, lengths, strict=True)]
    pages, offsets = torch.randperm(sum(listed)).to(device), totals(listed, device)[:-1] - dropped
    positions = [torch.arange(*span, device=device) for span in zip(firsts, lengths, strict=True)]
    slots = [pages[at + p // page_size] * page_size + p % page_size for at, p in zip(offsets, positions, strict=True)]

    table = torch.arange(len(pages), device=device)[None]
    cache = KVCache.allocate(len(pages), heads[1], page_size, 64, format, block_table=table, device=device)
    cache, written = changed(cache, filled_with(0xFF)), torch.cat(slots)[None]
    k, v = torch.randn(2, 1, heads[1], written.numel(), 64).to(device, torch.bfloat16)
    with mock.patch.dict("os.environ", TRITON_INTERPRET="0"):
        cache.append(k, v, written)
    q = torch.randn(sum(counts) + padding, heads[0], 64).to(device, torch.bfloat16)
    q[sum(counts) :] = torch.nan
    arguments = {"q": q, "cu_seqlens_q": totals(counts, device), "lengths": totals(lengths, device).diff()}
    arguments |= {"k_cache": cache.k, "v_cache": cache.v, "k_scales": cache.k_scales, "v_scales": cache.v_scales}
    arguments |= {"pages": pages, "page_offsets": offsets, "format": format, "window_left": window_left}
    stored = [x[0].transpose(0, 1) for x in contents(cache)]
    return arguments, [[x[own] for x in stored] for own in slots]


def assert_matches_each_sequence(arguments, stored):
    with poisoned_allocations():
        out = opweld.paged_attention(**arguments)
    bounds, window = arguments["cu_seqlens_q"].tolist(), (arguments["window_left"], 0)

    def oracle(dtype):
        queries = arguments["q"].tensor_split(bounds)[1:-1]
        operands = ([x.to(dtype) for x in (q, *kv)] for q, kv in zip(queries, stored, strict=True) if len(q))
        return torch.cat([attend(*each, causal=True, window=window)[0] for each in operands])

    assert out.is_contiguous() and not out[bounds[-1] :].any()
    assert_accurate("out", out[: bounds[-1]], oracle(torch.bfloat16), lambda: oracle(torch.float64))


@contextlib.contextmanager
def noting_splits():
    """The numbers of splits that the combine was told of."""
    launches, noted = [], set()
    with intercepted_launches(lambda launch: (launches.append(launch), launch.run())):
        yield noted
    noted.update(splits for _, count, _, splits in launches[-1].arguments["records"].tolist() if count)


@pytest.mark.parametrize("format", FORMATS)
def test_a_step_that_mixes_decoding_with_prompts(format, device):
    sequences = [(1, 200), (0, 0), (1, 1), (21, 21), (2, 64), (35, 170)]
    assert_matches_each_sequence(*step_of(sequences, device, format, padding=5))


@pytest.mark.parametrize(("page_size", "window_left"), [(64, 150), (128, 0), (24, 70)])
def test_a_window_needs_only_the_pages_that_it_sees(page_size, window_left, device):
    sequences = [(1, 1000), (20, 530), (1, 9), (18, 18)]
    arguments, stored = step_of(sequences, device, page_size=page_size, window_left=window_left)
    assert arguments["page_offsets"][0] < 0
    assert_matches_each_sequence(arguments, stored)


def test_decoding_splits_a_long_sequence_among_short_ones(device):
    arguments, stored = step_of([(1, 3), (1, 70), (1, 1300), (1, 64), (1, 130), (0, 0)], device, padding=1)
    with noting_splits() as splits:
        assert_matches_each_sequence(arguments, stored)
    assert max(splits) > 2


def test_a_short_chunk_after_a_long_prefix_is_split(device):
    arguments, stored = step_of([(6, 6), (19, 1600)], device)
    with noting_splits() as splits:
        assert_matches_each_sequence(arguments, stored)
    assert min(splits) > 1


def test_a_long_sequence_in_a_step_that_looks_like_decoding(device):
    assert_matches_each_sequence(*step_of([(1, 5), (10, 200), *[(0, 0)] * 9], device))


def test_more_sequences_than_a_program_reads_at_once(device):
    """In the decode kernel of a quantised cache, that is 128."""
    sequences = [*[(1, 1)] * 2, *[(0, 0)] * 125, (1, 40), (2, 30), (1, 70)]
    assert_matches_each_sequence(*step_of(sequences, device, "int8-group64"))


@pytest.mark.parametrize("heads", [(14, 2), (70, 1)])
def test_groups_of_heads_that_do_not_fill_their_tiles(heads, device):
    assert_matches_each_sequence(*step_of([(1, 130), (3, 70)], device, heads=heads))


def test_sinks_join_a_split_softmax_once(device):
    arguments, _ = step_of([(1, 600), (5, 1100)], device)
    assert_meets_contract(CASE, arguments | {"sinks": torch.tensor([7.0, -3.0, 9.0, 0.0], device=device)})


@pytest.mark.parametrize("count", [1, 6])
def test_entries_that_lead_nowhere_hide_their_keys(count, device):
    """The cache is the middle page of three, and the list the middle of a longer one that names that page."""
    k, v = torch.full((2, 3, 1, 64, 64), torch.nan, dtype=torch.bfloat16, device=device)
    k[1], v[1] = 0, 1
    pages = torch.tensor([0, -1, 1, 1 << 32, 0, -(1 << 63), 0], device=device)[1:-1]
    lengths = torch.tensor([1 << 40, 192, 128, 64, 64, 64, -(1 << 63)], device=device)
    offsets = torch.tensor([-2, 0, 4, -1, (1 << 63) - 1, -(1 << 63), 3], device=device)
    q = torch.ones(7 * count, 4, 64, dtype=torch.bfloat16, device=device)
    out = opweld.paged_attention(q, k[1:2], v[1:2], totals([count] * 7, device), lengths, pages, offsets)
    assert (out[:count] == 1).all() and not out[count:].any()


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_cache_past_2_to_the_31(tokens, device, whole_gpu):
    """On a CPU, the memory of the pages that are not used is never mapped."""
    num_pages = 2**31 // (64 * 64) + 1
    k_cache, v_cache = (torch.empty(num_pages, 1, 64, 64, dtype=torch.bfloat16, device=device) for _ in "kv")
    cache = KVCache(k_cache, v_cache, torch.arange(num_pages, device=device)[None])
    q, k, v = (torch.randn(length, heads, 64).to(k_cache) for length, heads in ((tokens, 4), (90, 1), (90, 1)))
    pages = torch.tensor([num_pages - 1, 0], device=device)
    slots = (pages[:, None] * 64 + torch.arange(64, device=device)).view(1, -1)[:, :90]
    cache.append(k.transpose(0, 1)[None], v.transpose(0, 1)[None], slots)
    assert torch.equal(k_cache[-1, 0], k[:64, 0])
    arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "pages": pages, "window_left": -1}
    bounds = {"cu_seqlens_q": totals([tokens], device), "lengths": pages.new_tensor([90]), "page_offsets": pages[1:]}
    assert_matches_each_sequence(arguments | bounds, [(k, v)])


@pytest.mark.gpu
def test_one_cuda_graph_serves_other_lengths():
    first, _ = step_of([(1, 640), (40, 640), (1, 64)], "cuda")
    second, _ = step_of([(30, 1200), (0, 0), (2, 128)], "cuda", padding=10)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = opweld.paged_attention(**first)
    second = {name: first[name].copy_(x) if torch.is_tensor(x) else x for name, x in second.items()}
    graph.replay()
    assert torch.equal(out, opweld.paged_attention(**second))


@pytest.mark.gpu
@pytest.mark.parametrize("workload", CASE.workloads)
def test_the_benchmarks_steps(workload, whole_gpu, monkeypatch):
    monkeypatch.setattr(launchers, "device_info", devices.device_info)
    assert_meets_contract(CASE, CASE.workloads[workload](torch.device("cuda")))


def launches_of(arguments, gpu=devices.H100):
    launches = []
    with (
        mock.patch.dict("os.environ", TRITON_INTERPRET="1"),
        mock.patch.object(launchers, "device_info", lambda device: gpu),
        intercepted_launches(launches.append),
    ):
        opweld.paged_attention(**arguments)
    return launches


@pytest.mark.no_device
def test_no_size_or_alignment_of_a_step_compiles_a_kernel():
    backend, variants = make_backend(GPUTarget("cuda", 90, 32)), set()
    for tokens, sequences, listed in itertools.product((1, 16, 17, 8192), (1, 9, 16, 512), (1, 16, 4095)):
        arguments = offline.step(128, tokens=tokens, sequences=sequences)
        pages = {"pages": arguments["pages"][-listed:]} | {
            name: arguments[name][:listed] for name in ("k_cache", "v_cache")
        }
        launches = launches_of(arguments | pages)
        assert len(launches) == 2 or tokens > sequences
        for kernel, _, _, given in launches:
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            variants.add((kernel.__name__, repr(bind(**given)[1:])))
    assert sorted(name for name, _ in variants) == ["combine_tokens"] * 2 + ["paged_decode", "paged_prefill"]


@pytest.mark.no_device
@pytest.mark.newest
@pytest.mark.parametrize(
    ("step", "gpu"),
    [
        ("d128", devices.H100),
        *(pytest.param(step, devices.H100, marks=pytest.mark.slow) for step in ("d64", "d128-rk8v4", "d256")),
        pytest.param("d128", gpus.RTX_3090, marks=pytest.mark.slow),
    ],
)
def test_all_workers_are_resident_and_their_loads_and_products_run_ahead(step, gpu, monkeypatch):
    """A second wave of the decode kernel would double its time."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for kernel, _, _, arguments in launches_of(offline.STEPS[step](), gpu)[:2]:
        compiled = compile_offline(kernel, gpu.arch, arguments)
        shared_memory, registers, spilled_bytes = resources_of(compiled)
        resident = -(-arguments["num_workers"] * arguments["TILING"].num_groups // gpu.num_sms)
        # Each program takes 1 KiB more, which the limit for one leaves out.
        assert resident * (shared_memory + 1024) <= gpu.shared_memory + 1024
        assert resident * registers * 32 * arguments["num_warps"] <= 1 << 16 and spilled_bytes <= 128
        # Of the rows, only the queries are loaded where they are needed. The sinks are a column.
        assert len(re.findall(r"tt\.load .*x\d\d+x!tt\.ptr<(?:bf16|i16)>", compiled.asm["ttgir"])) == 1
        assert "serialized" not in report_on(compiled)


_STEP = offline.step(64, tokens=3, sequences=2)
REFUSALS = {
    "q is of shape [1, 3, 32, 64], but must be of shape [tokens, heads, head size]": {"q": _STEP["q"][None]},
    "cu_seqlens_q is of shape [2], but must be of shape [3]": {"cu_seqlens_q": _STEP["lengths"]},
    "page_offsets is of shape [3], but must be of shape [2]": {"page_offsets": _STEP["cu_seqlens_q"]},
    "pages is of shape [2, 2048], but must be of shape [listed pages]": {"pages": _STEP["pages"].view(2, -1)},
    "lengths is torch.float32, but must be torch.int32": {"lengths": torch.ones(2)},
    "k_cache's head count is 8, but must be a divisor of q's 12": {"q": _STEP["q"][:, :12]},
    "the page size is 0": {name: _STEP[name][:, :, :0] for name in ("k_cache", "v_cache")},
    "k_cache is torch.bfloat16, but must be torch.uint8": {"format": "fp8"},
    "window_left is -2, but must be 0 or more": {"window_left": -2},
}


@pytest.mark.no_device
@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError)) as refusal:
        opweld.paged_attention(**_STEP | REFUSALS[message])
    assert f"paged_attention: {message}" in str(refusal.value)
