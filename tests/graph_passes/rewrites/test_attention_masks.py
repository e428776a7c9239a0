"""What the op is given for a mask that the graph builds, and for a finite fill among other masks."""

import math

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.benchmarks.accuracy.tiny_architectures import inputs_for, tiny_model
from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of
from opweld.graph_passes.matching.effects import named_arguments
from opweld.graph_passes.matching.values import value
from opweld.graph_passes.options import Options
from tests.graph_passes.harness import ALWAYS, Recorder, assert_same_behaviour, cases, check

B, H, Q, K, D = 2, 4, 9, 13, 16
ONE = {"attention": 1}
LOWEST = torch.finfo(torch.float32).min
KEYS, SQUARE, DENSE = (B, 1, 1, K), (1, 1, Q, K), (B, 1, Q, K)
CAUSAL = {"causal": True}


@pytest.fixture
def operands(randn, device):
    """The first sequence is padded on the left, so that its first queries have nothing to see under causality."""
    shown = torch.arange(K, device=device) >= torch.tensor([[3], [0]], device=device)
    shown[1, -2:] = False
    return randn(B, H, Q, D), randn(B, H, K, D), randn(B, H, K, D), shown


def given(recorder, op="flash_attention"):
    """For each call of the op, its mask's shape and those bounds of its window that are set."""
    found = []
    for call in recorder.calls(op):
        arguments = named_arguments(call)
        unset = {"causal": False, "bottom_right": False, "window_left": -1, "window_right": -1}
        settings = {name: arguments[name] for name, default in unset.items() if arguments[name] != default}
        found.append(settings | ({"mask": tuple(value(arguments["mask"]).shape)} if arguments["mask"] else {}))
    return found


def calls_left(recorder):
    return {name_of(node) for module in recorder.graphs for node in module.graph.nodes}


def masked(build, apply):
    def program(q, k, v, shown):
        i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        return apply(q, k, v, build(i[:, None], j[None], shown))

    return program


def sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep)


def adding(fill):
    return lambda q, k, v, keep: (q @ k.mT / 4 + torch.where(keep, 0.0, fill)).softmax(-1) @ v


def filling(fill):
    return lambda q, k, v, keep: (q @ k.mT / 4).masked_fill(~keep, fill).softmax(-1) @ v


def gathered(shown, j):
    return shown[torch.arange(len(shown), device=j.device)[:, None, None, None], j]


def same_document(positions, i, j):
    documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return gathered(documents, i) == gathered(documents, j)


def ones(j):
    return torch.ones(Q, K, device=j.device)


def anded_in_place(i, j, shown):
    keep = j <= i
    keep &= j > i - 3
    return keep


MEANINGS = {
    "all true": (lambda i, j, shown: (i >= 0).expand(B, 1, -1, K), {}),
    "a window wider than all": (lambda i, j, shown: (i - j).abs() < K, {}),
    "causal": (lambda i, j, shown: j <= i, CAUSAL),
    "causal, negated": (lambda i, j, shown: ~(i < j), CAUSAL),
    "causal, transposed": (lambda i, j, shown: (j.mT - i.mT <= 0).mT, CAUSAL),
    "tril": (lambda i, j, shown: ones(j).tril().bool(), CAUSAL),
    "triu": (lambda i, j, shown: ones(j).triu(1) == 0, CAUSAL),
    "a slice of a larger one": (
        lambda i, j, shown: j.new_ones(20, 20).tril()[-K:][K - Q :, -K:] > 0,
        CAUSAL | {"bottom_right": True},
    ),
    "after a past": (lambda i, j, shown: j <= i + (K - Q), CAUSAL | {"bottom_right": True}),
    "looking ahead": (lambda i, j, shown: j < i + 3, {"window_right": 2}),
    "sliding": (lambda i, j, shown: (j <= i) & (j > i - 4), CAUSAL | {"window_left": 3}),
    "sliding, by De Morgan": (lambda i, j, shown: ~((j > i) | (j < i - 3)), CAUSAL | {"window_left": 3}),
    "sliding, in place": (anded_in_place, CAUSAL | {"window_left": 2}),
    "two-sided": (lambda i, j, shown: abs(i - j) <= 2, {"window_left": 2, "window_right": 2}),
    "two-sided, off centre": (lambda i, j, shown: ~((j - i - 1).abs() > 2), {"window_left": 1, "window_right": 3}),
    "the diagonal": (lambda i, j, shown: i == j, CAUSAL | {"window_left": 0}),
    "padding": (lambda i, j, shown: ((i >= 0) & gathered(shown, j)).expand(B, 1, -1, K), {"mask": KEYS}),
    "padding, transposed": (
        lambda i, j, shown: (shown.mT.clone()[None].permute(2, 0, 1) & (i >= 0))[:, None],
        {"mask": KEYS},
    ),
    "causal and padding": (lambda i, j, shown: (j <= i) & gathered(shown, j), CAUSAL | {"mask": KEYS}),
    "shifted padding": (lambda i, j, shown: (j <= i) & gathered(shown, j - 1), CAUSAL | {"mask": KEYS}),
    "one document": (lambda i, j, shown: (j <= i) & same_document((j + 5).expand(B, K), i, j), CAUSAL),
    "packed": (lambda i, j, shown: (j <= i) & same_document((j % 5).expand(B, K), i, j), CAUSAL | {"mask": DENSE}),
    "positions that skip": (lambda i, j, shown: same_document((2 * j).expand(B, K), i, j), {"mask": DENSE}),
    "strictly causal": (lambda i, j, shown: j < i, {"mask": SQUARE}),
    "a steeper line": (lambda i, j, shown: j <= 2 * i, {"mask": SQUARE}),
    "the other diagonal": (lambda i, j, shown: j + i <= K, {"mask": SQUARE}),
    "outside a window": (lambda i, j, shown: abs(i - j) > 2, {"mask": SQUARE}),
    "a prefix": (lambda i, j, shown: (j <= i) | (j < 3), {"mask": SQUARE}),
    "all but the first query": (lambda i, j, shown: (i >= 1) & (j >= 0), {"mask": (1, 1, Q, 1)}),
    "an offset in a tensor": (lambda i, j, shown: j <= i + shown[0, :5].sum(), {"mask": SQUARE}),
    "indices that wrap around": (lambda i, j, shown: (j + 120).to(torch.int8) <= i + 120, {"mask": SQUARE}),
    "a fraction": (lambda i, j, shown: j - i <= 0.5, {"mask": SQUARE}),
}


@pytest.mark.newest
@pytest.mark.parametrize(("build", "expected"), **cases(MEANINGS))
def test_what_a_mask_means(build, expected, operands):
    # SDPA's own kernels for the GPU take no mask with one column, and differ on a query that sees nothing.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        recorder = check(masked(build, sdpa), *operands, fused=ONE, functionalize=False)
    assert given(recorder) == [expected]
    assert "mask" in expected or (not recorder.calls("summarize_mask") and "arange" not in calls_left(recorder))


FINITE = {
    "all true": ("all true", LOWEST, {}),
    "causal": ("causal", LOWEST, CAUSAL),
    "causal, under -inf": ("causal", -math.inf, CAUSAL),
    "sliding": ("sliding", -1e9, CAUSAL | {"window_left": 3}),
    "a fill that leaves some weight": ("causal", -3.0, {"mask": SQUARE}),
    "padding": ("padding", LOWEST, {"mask": KEYS}),
    "padding, lightly": ("padding", -3.0, {"mask": KEYS}),
    "rows with nothing to see": ("causal and padding", LOWEST, {"mask": DENSE}),
}


@pytest.mark.parametrize("apply", [adding, filling])
@pytest.mark.parametrize(("meaning", "fill", "expected"), **cases(FINITE))
def test_a_finite_fill_becomes_a_window_only_if_no_row_can_see_it(apply, meaning, fill, expected, operands):
    recorder = check(masked(MEANINGS[meaning][0], apply(fill)), *operands, fused=ONE, functionalize=False)
    assert given(recorder) == [expected]


def test_queries_past_the_last_keys_window_keep_a_finite_fill(operands):
    q, k, v, shown = operands
    program = masked(MEANINGS["sliding"][0], filling(LOWEST))
    assert given(check(program, k, q, v[:, :, :Q], shown, fused=ONE)) == [{"mask": (1, 1, K, Q)}]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("meaning", ["sliding", "two-sided", "after a past"])
def test_the_kernels_take_a_window_with_padding(meaning, randn, device):
    shown = torch.arange(150, device=device) < torch.tensor([[150], [149]], device=device)
    build, window = MEANINGS[meaning]
    program = masked(lambda i, j, shown: build(i, j, shown) & gathered(shown, j), filling(-math.inf))
    qkv = (randn(B, 1, length, D, dtype=torch.float16) for length in (150 - (K - Q), 150, 150))
    assert given(check(program, *qkv, shown, fused=ONE)) == [window | {"mask": (B, 1, 1, 150)}]


@pytest.mark.parametrize("victim", ["i", "causal", "shown", "keep"])
@pytest.mark.parametrize("moment", range(3))
def test_writes_to_what_builds_the_mask_are_seen(victim, moment, operands):
    def program(q, k, v, shown):
        def write(now, **tensors):
            if now == moment and victim in tensors:
                tensors[victim][-1].fill_(1)

        i, j = torch.arange(Q, device=q.device)[:, None], torch.arange(K, device=q.device)
        write(0, i=i, shown=shown)
        causal = j + 1 <= i + 1
        write(1, i=i, shown=shown, causal=causal[:4])
        keep = causal & shown[1:, None, None]
        write(2, i=i, shown=shown, causal=causal[:4], keep=keep)
        return sdpa(q, k, v, keep)

    check(program, *operands, fused=ONE, functionalize=False)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda i, j, shown: j <= i + (j.shape[1] - len(i)), CAUSAL | {"bottom_right": True}),
        (lambda i, j, shown: (j <= i) & (j > i - K), CAUSAL | {"window_left": K - 1}),
        (lambda i, j, shown: j <= i + len(i) // 2, None),
        (lambda i, j, shown: (i >= 0) & (j < K), None),
    ],
    ids=["after a past", "a window that the first call does not fill", "a window that grows", "true at first"],
)
def test_one_graph_serves_all_lengths(build, expected, randn):
    program, recorder = masked(build, filling(-math.inf)), Recorder(functionalize=False)
    compiled = torch.compile(program, backend=recorder, fullgraph=True, dynamic=True)
    for queries, keys in ((Q, K), (20, 31), (17, 17)):
        assert_same_behaviour(compiled, program, (*(randn(B, H, n, D) for n in (queries, keys, keys)), None))
    (found,) = given(recorder)
    assert found == expected if expected else list(found) == ["mask"]


OWN_WINDOWS = {
    "none": {},
    "causal": CAUSAL,
    "after a past": CAUSAL | {"bottom_right": True, "window_left": 5},
    "two-sided": {"window_left": 1, "window_right": 4},
    "the last keys": {"bottom_right": True, "window_left": 1},
}


def our_op(op, window, fill=None, **others):
    def attend(q, k, v, keep):
        mask = keep if fill is None else torch.where(keep, 0.0, fill)
        options = {"causal": False, "bottom_right": False} | window | others
        return getattr(torch.ops.opweld, op)(q, k, v, mask=mask.expand(B, 1, Q, K), **options)[0]

    return attend


@pytest.mark.parametrize("op", ["flash_attention", "cache_attention"])
@pytest.mark.parametrize(
    ("meaning", "window", "fill", "expected"),
    [
        ("sliding", "none", None, CAUSAL | {"window_left": 3}),
        ("sliding", "two-sided", LOWEST, CAUSAL | {"window_left": 1}),
        ("after a past", "after a past", None, OWN_WINDOWS["after a past"]),
        ("causal and padding", "causal", -math.inf, CAUSAL | {"mask": KEYS}),
        ("padding", "after a past", LOWEST, OWN_WINDOWS["after a past"] | {"mask": KEYS}),
        ("causal and padding", "none", LOWEST, None),
        ("sliding", "after a past", None, CAUSAL | {"window_left": 1}),
        ("sliding", "the last keys", None, None),
        ("a prefix", "causal", None, None),
    ],
)
@torch.no_grad()
def test_a_call_of_our_own_op_takes_the_masks_meaning(op, meaning, window, fill, expected, operands):
    program = masked(MEANINGS[meaning][0], our_op(op, OWN_WINDOWS[window], fill))
    recorder = check(program, *operands, fused=ONE if expected else {}, functionalize=False)
    assert not expected or given(recorder, op) == [expected]


def test_a_call_of_our_own_op_keeps_its_gradients(operands):
    check(masked(MEANINGS["causal and padding"][0], our_op("flash_attention", {})), *operands, fused=ONE)


@torch.no_grad()
def test_a_call_whose_window_follows_its_lengths_keeps_its_mask(operands, device):
    attend = our_op("cache_attention", OWN_WINDOWS["after a past"], lengths=torch.tensor([K - 2, K], device=device))
    check(masked(MEANINGS["after a past"][0], attend), *operands, fused={})


def test_a_decode_step_keeps_its_mask(operands):
    with torch.no_grad():
        recorder = check(masked(MEANINGS["causal and padding"][0], sdpa), *operands, fused=ONE)
    assert recorder.argument("cache_attention", "mask").shape == DENSE


T = 19
PADDED, SLIDING = {"mask": (B, 1, 1, T)}, CAUSAL | {"window_left": 7}
MODELS = {
    "vit": ("vit", "sdpa", False, [{}, {}]),
    "vit, written out": ("vit", "eager", False, [{}, {}]),
    "bert": ("bert", "sdpa", True, [PADDED] * 2),
    "bert, written out": ("bert", "eager", True, [PADDED] * 2),
    "modernbert": ("modernbert", "sdpa", True, [PADDED, PADDED | {"window_left": 4, "window_right": 4}]),
    "llama": ("llama", "sdpa", False, [CAUSAL] * 2),
    "llama, padded": ("llama", "sdpa", True, [PADDED | CAUSAL] * 2),
    "gpt-oss": ("gpt_oss", "eager", False, [SLIDING, CAUSAL]),
    "deberta": ("deberta-v2", "eager", True, [{"mask": (B, H, T, T)}] * 2),
    "gpt-neo": ("gpt_neo", "eager", True, [{"mask": (B, 1, T, T)}] * 2),
    "mpt": ("mpt", "eager", True, [{"mask": (B, H, T, T)}] * 2),
}
SUMMARIES = {"modernbert": 2, "deberta-v2": 2, "gpt_neo": 2}


@pytest.mark.newest
@pytest.mark.parametrize(("name", "attention", "padded", "expected"), **cases(MODELS))
def test_transformers_masks(name, attention, padded, expected, device):
    model, recorder = tiny_model(name, attention).to(device), Recorder(functionalize=False)
    inputs = {key: x.to(device) for key, x in inputs_for(name, model).items() if padded or key != "attention_mask"}
    if padded:
        inputs["attention_mask"][0, :3] = 0
    # Without a cache, a decoder also looks for packed sequences.
    inputs |= {"use_cache": False} if CAUSAL.keys() <= expected[0].keys() or name in ("gpt_neo", "mpt") else {}
    assert_same_behaviour(torch.compile(model, backend=recorder, dynamic=False), model, kwargs=inputs)
    assert given(recorder) == expected
    assert len(recorder.calls("summarize_mask")) == SUMMARIES.get(name, int(padded))
    assert padded or calls_left(recorder).isdisjoint({"le", "gt", "and", "cumsum"})


def lowest(x):
    return torch.finfo(x.dtype).min


def penalty(keep, like):
    return torch.zeros_like(keep, dtype=like.dtype).masked_fill(~keep, lowest(like))


MIXED = {
    "bias, then fill": lambda s, bias, keep, other: (s + bias).masked_fill(~keep, lowest(s)),
    "fill, then bias": lambda s, bias, keep, other: s.masked_fill(~keep, lowest(s)) + bias,
    "fill, then the other's penalty": lambda s, bias, keep, other: s.where(keep, lowest(s)) + penalty(other, s),
    "a light penalty, then fill": lambda s, bias, keep, other: (s + (bias - 30 * ~other)).where(keep, lowest(s)),
    "-inf, then fill": lambda s, bias, keep, other: s.where(other, -math.inf).where(keep, lowest(s)),
    "fill, then -inf": lambda s, bias, keep, other: s.where(keep, lowest(s)).where(other, -math.inf),
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("hide", **cases(MIXED))
def test_a_finite_fill_among_other_masks(hide, dtype, randn, device):
    def program(q, k, v, bias, keep):
        causal = torch.ones(Q, K, dtype=torch.bool, device=q.device).tril()
        return hide(q @ k.mT / 4, bias, keep, causal).softmax(-1) @ v

    keep = torch.rand(B, 1, Q, K, device=device) > 0.4
    keep[..., 0], keep[0, 0, 2] = True, False
    qkv = (randn(B, 2, length, D, dtype=dtype) for length in (Q, K, K))
    check(program, *qkv, randn(2, Q, K, dtype=dtype), keep, fused=ONE, functionalize=False)


def test_a_fill_that_ties_with_a_penalty_shares_the_row_with_it(operands):
    """GPT-Neo's local layers in float32, at a query whose window is all padding."""

    def program(q, k, v, shown):
        near = torch.ones(Q, K, dtype=torch.bool, device=q.device).tril().triu(-1)
        return ((q @ k.mT).where(near, LOWEST) + penalty(shown[:, None, None], q)).softmax(-1) @ v

    with torch.no_grad():
        check(program, *operands, fused=ONE)


@pytest.mark.usefixtures("either_path")
def test_a_finite_fill_after_a_bias_hides_a_nan_key(operands, randn):
    def program(q, k, v, shown, bias):
        return (q @ k.mT + bias).masked_fill(~shown[:, None, None], LOWEST).softmax(-1) @ v

    q, k, v, shown = (x.detach() for x in operands)
    shown[1] = False  # All its queries attend to the filled keys alike.
    k[:2, :, 1], recorder = math.nan, Recorder()
    arguments = (q, k, v, shown, randn(Q, K, grad=False))
    torch.testing.assert_close(torch.compile(program, backend=recorder)(*arguments), program(*arguments))
    assert recorder.fused == ONE


def test_the_policy_is_told_what_is_left_of_the_mask(monkeypatch):
    asked = []
    monkeypatch.setattr(policy, "attention", lambda setting, site: asked.append(site))
    q, k = (torch.empty(B, heads, n, 64, dtype=torch.bfloat16, device="meta") for heads, n in ((8, 100), (2, 300)))
    program = masked(
        lambda i, j, shown: (j <= i) & (j > i - 32) & gathered(shown, j),
        lambda q, k, v, keep: sdpa(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), keep),
    )
    opweld.explain.on("sm_90")(program, q, k, k, torch.empty(B, 300, dtype=torch.bool, device="meta"))
    flags = dict.fromkeys(("varies", "trains", "decodes", "by_hand", "fits_sdpa"), False) | {"had_mask": True}
    assert asked == [policy.AttentionSite(B * 8, 100, 300, 64, True, "keys", **flags)]


BY_TORCH = {
    "all true": ("all true", 2, (None, False, True)),
    "causal": ("causal", 2, (None, True, True)),
    "padding": ("padding", H, ((B, 1, 1, K), False, False)),
    "sliding": ("sliding", H, None),
    "causal and padding": ("causal and padding", H, None),
}


@pytest.mark.parametrize("apply", [sdpa, filling(-math.inf)], ids=["sdpa", "written out"])
@pytest.mark.parametrize(("meaning", "heads", "expected"), **cases(BY_TORCH))
def test_torchs_kernel_is_called_without_the_dense_mask(apply, meaning, heads, expected, operands, randn, monkeypatch):
    class Previewing(Recorder):
        def rewrite_options(self, *_):
            return Options("profitable", frozenset(), Options.parse().inductor, previewed=(9, 0))

    def repeating(q, k, v, keep):
        return apply(q, *(x.repeat_interleave(H // heads, 1) for x in (k, v)), keep)

    program, shown = masked(MEANINGS[meaning][0], repeating), operands[3].clone()
    shown[:, 0] = True
    monkeypatch.setattr(policy, "attention", lambda setting, site: policy.PREFERS_TORCH if site.fits_sdpa else None)
    qkv = [randn(B, count, K, D, dtype=torch.float16) for count in (H, heads, heads)]
    recorder = Previewing()
    assert_same_behaviour(torch.compile(program, backend=recorder), program, (*qkv, shown))
    calls = recorder.graphs[0].graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    found = [(c.args[3] and value(c.args[3]).shape, c.kwargs["is_causal"], c.kwargs["enable_gqa"]) for c in calls]
    assert (found, recorder.reasons) == (([expected], [policy.PREFERS_TORCH]) if expected else ([], []))
    assert "le" not in calls_left(recorder)


@pytest.mark.parametrize("meaning", ["sliding", "causal and padding"])
def test_through_inductor(meaning, operands):
    program = masked(MEANINGS[meaning][0], sdpa)
    compiled = torch.compile(program, backend="opweld", options=ALWAYS, fullgraph=True)
    assert_same_behaviour(compiled, program, operands)
