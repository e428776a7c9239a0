"""`sample_tokens` and `warp_logits` against transformers' processors, and what the table of cases cannot reach."""

import math
import re
from functools import partial

import pytest
import torch
import transformers

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.sampling.tokens import config, reference
from opweld.testing.accuracy import assert_meets_contract, poisoned_allocations
from opweld.testing.drawing import with_layout
from tests.hf.speculative.distributions import SIGNIFICANCE, p_value

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NO_PENALTIES = dict.fromkeys(("counts", "slots", "penalties"))
SETTINGS = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_k": 300, "top_p": 0.8, "temperature": 1.3},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.2},
    {"top_p": 0.9},
    {"top_p": 0.2},
    {"top_p": 0.95, "min_p": 0.1},
    {"top_p": 0.5, "min_p": 0.001},
    {"min_p": 0.05, "temperature": 2.0},
]


def logits_of(batch, vocabulary, device, scale=1.0, dtype=torch.float32):
    return (torch.randn(batch, vocabulary, generator=torch.Generator().manual_seed(0)) * scale).to(device, dtype)


def call_of(logits, settings):
    """A row for each of `settings`. A filter that none of them names is None."""
    columns = {name: torch.tensor([row.get(name, off) for row in settings]) for name, off in OFF.items()}
    used = {"temperature"}.union(*settings)
    filters = {name: column.to(logits.device) if name in used else None for name, column in columns.items()}
    rows = torch.arange(len(logits), device=logits.device)
    return {"logits": logits, **filters, "seeds": rows * 0x1234_5678_9ABC - 9, "offsets": rows + 3, **NO_PENALTIES}


def processed(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return transformers.LogitsProcessorList([*warpers, transformers.MinPLogitsWarper(min_p)])(None, logits.float())


@pytest.fixture
def small_tiles(monkeypatch):
    """Short rows then take the paths of long ones: several tiles to a program, rounds, and lists beyond the lanes."""
    for name, value in {"TILE_BLOCKS": 2, "LANES": 256, "FEW_BLOCKS": 3, "num_splits": lambda *_: 2}.items():
        monkeypatch.setattr(config, name, value)
    with poisoned_allocations():  # No earlier call is replayed.
        yield


@pytest.mark.parametrize("settings", SETTINGS[:5] + SETTINGS[-1:], ids=str)
def test_draws_follow_transformers_distribution(settings):
    """Other tests hold the kernels to the reference's very tokens. Half the draws vary by seed, half by offset."""
    draws, logits = 8000, logits_of(1, 300, "cpu")
    call = call_of(logits.expand(draws, -1), [settings] * draws)
    call["seeds"], call["offsets"] = (torch.arange(-draws // 2, draws // 2).mul(sign).clamp(min=0) for sign in (1, -1))
    tokens, logprobs = reference.sample_tokens(**call)
    expected = processed(logits, **settings)[0].log_softmax(0)
    torch.testing.assert_close(logprobs, expected[tokens])
    assert p_value(tokens, expected.exp()) > SIGNIFICANCE


def test_the_random_numbers_are_philox():
    """These are two of the known answers that come with Random123."""
    zeros, ones = torch.tensor(0), torch.tensor(0xFFFFFFFF)
    assert reference.philox(zeros, (zeros,) * 4) == 0x6627E8D5
    assert reference.philox(zeros - 1, (ones,) * 4) == 0x408F276D


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("scale", [0.3, 4.0], ids=["flat", "peaked"])
def test_each_row_has_transformers_distribution_for_its_own_settings(scale, device):
    logits = logits_of(len(SETTINGS), 1200, device, scale)
    call = call_of(logits, SETTINGS)
    tokens, logprobs = opweld.sample_tokens(**call)
    expected = torch.cat([processed(row[None], **settings) for row, settings in zip(logits, SETTINGS, strict=True)])
    assert tokens.equal(reference.sample_tokens(**call)[0])
    torch.testing.assert_close(logprobs, expected.log_softmax(1).gather(1, tokens[:, None])[:, 0])


@pytest.mark.parametrize("scale", [0.6, 4.0], ids=["flat", "peaked"])
def test_a_models_vocabulary(scale, device):
    """With the real tiles. A GPU takes every setting, and enough rows that programs loop."""
    settings = [*SETTINGS, {"top_k": 5000, "top_p": 0.9}, {"temperature": 0.0}] * 8
    settings, vocabulary = (settings, 151_936) if device == "cuda" else (settings[3:5], 20_000)
    logits = logits_of(len(settings), vocabulary, device, scale, torch.bfloat16)
    assert_meets_contract(CASES["sample_tokens"], call_of(logits, settings))


def test_a_row_draws_the_same_bits_alone_and_however_it_is_split(device, request):
    settings = [SETTINGS[index] for index in (0, 2, 4, 6)] + [{"temperature": 0.0}]
    call = call_of(with_layout(logits_of(5, 1104, device, dtype=torch.bfloat16), "offset"), settings)
    together = opweld.sample_tokens(**call)
    request.getfixturevalue("small_tiles")
    for row, own in enumerate(settings):
        alone = call_of(call["logits"][row : row + 1].clone(), [own])
        alone |= {name: call[name][row : row + 1] for name in ("seeds", "offsets")}
        assert [each.item() for each in opweld.sample_tokens(**alone)] == [each[row].item() for each in together]


@pytest.mark.usefixtures("small_tiles")
def test_ties_at_a_cut_are_all_kept(device):
    logits = torch.zeros(4, 700, device=device)
    logits[:3, 5], logits[:3, 600:] = 1, -1
    tokens, logprobs = opweld.sample_tokens(
        **call_of(logits, [{"top_k": 2}, {"top_p": 0.1}, {"top_p": 0.0}, {"top_p": 0.5}])
    )
    totals = torch.tensor([599 + math.e, 599 + math.e, math.e, 700], device=device)
    torch.testing.assert_close(logprobs, logits.gather(1, tokens[:, None])[:, 0] - totals.log())


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_fewer_allowed_tokens_than_top_k(masked, device):
    logits = torch.full((2, 600), masked, device=device)
    logits[:, [3, 599]] = 2.0
    tokens, logprobs = opweld.sample_tokens(**call_of(logits, [{"top_k": 4}, {"top_k": 50, "top_p": 0.9}]))
    assert set(tokens.tolist()) <= {3, 599} and logprobs.exp().tolist() == pytest.approx([0.5, 0.5])


def test_extreme_temperatures(device):
    logits = logits_of(4, 200, device, scale=30.0)
    logits[:, 100:] = -math.inf
    settings = [{"temperature": each, "top_p": 0.999} for each in (1e-42, 1e-20, -1.0, math.inf)]
    tokens, logprobs = opweld.sample_tokens(**call_of(logits, settings))
    assert tokens[:3].equal(logits[:3].argmax(1)) and logprobs[:2].tolist() == [0, 0]
    assert logprobs[3].item() == pytest.approx(-math.log(100))


def test_penalties_and_counts(device):
    logits = logits_of(4, 150, device)
    prompt, generated = logits.topk(6).indices[:, ::2], logits.topk(3).indices[:, [1, 1, 2]]
    times = torch.zeros_like(logits).scatter_add(1, generated, torch.ones_like(logits))
    counts = (2 * times + torch.zeros_like(logits).scatter(1, prompt, 1)).int()[[1, 0]]
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.cat((prompt, generated), 1), logits)
    expected = torch.cat(((expected - 0.3 * times - 0.2 * (times > 0))[:2], logits[2:]))
    before, slots = counts.clone(), torch.tensor([1, 0, -1, 2], device=device)
    penalty = {"counts": counts, "slots": slots, "penalties": torch.tensor([1.7, 0.3, 0.2], device=device).expand(4, 3)}
    tokens, logprobs = opweld.sample_tokens(**call_of(logits, [{"temperature": 0.0}, {}] * 2) | penalty)
    torch.testing.assert_close(logprobs, expected.log_softmax(1).gather(1, tokens[:, None])[:, 0])
    assert tokens[::2].equal(expected[::2].argmax(1))
    assert (counts - before).equal(2 * torch.nn.functional.one_hot(tokens[[1, 0]], 150).int())


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_a_row_without_a_distribution_spoils_no_other(settings, device):
    logits = logits_of(6, 300, device)
    sound = opweld.sample_tokens(**call_of(logits, [settings] * 6))
    logits[0, [7, 140]], logits[0, [150, 290]], logits[1, [140, 200]] = math.inf, math.nan, math.inf
    logits[2], logits[3], logits[4, 299] = -math.inf, math.nan, math.nan
    counts, slots = torch.zeros_like(logits, dtype=torch.int32), torch.arange(6, device=device)
    penalty = {"counts": counts, "slots": slots, "penalties": torch.ones(6, 3, device=device)}
    tokens, logprobs = opweld.sample_tokens(**call_of(logits, [settings] * 6) | penalty)
    assert tokens[:5].tolist() == ([150, 140, 0, 0, 299] if settings.get("temperature") == 0 else [-1] * 5)
    assert logprobs[:5].isnan().all() and (tokens[5], logprobs[5]) == (sound[0][5], sound[1][5])
    assert counts.sum(1).equal(2 * (tokens >= 0))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_warped_logits_are_transformers_ties_included(settings, device, monkeypatch):
    if device == "cpu":  # A GPU's sort is stable unasked.
        monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    logits = (logits_of(2, 1200, device) * torch.tensor([[1.0], [3.0]], device=device)).mul(4).round() / 4
    scores, expected = torch.ops.opweld.warp_logits(logits, **settings)[0], processed(logits, **settings)
    torch.testing.assert_close(scores, expected, rtol=2e-7, atol=0)
    if settings == {"top_p": 0.9}:
        last = expected.where(expected.isfinite(), math.inf).amin(1, keepdim=True)
        assert ((logits == last) & expected.isinf()).any(1).all()


@pytest.mark.parametrize(("vocabulary", "top_p", "kept"), [(10, 0.9, 9), (700, 0.93, 651), (256, 0.5, 128)])
def test_a_whole_share_of_equal_tokens(vocabulary, top_p, kept, device):
    logits = torch.zeros(1, vocabulary, device=device)
    for warp in (torch.ops.opweld.warp_logits, reference.warp_logits):
        assert warp(logits, top_p=top_p)[0][0].isfinite().tolist() == [False] * (vocabulary - kept) + [True] * kept


def test_times_give_the_draws_of_multinomial(device):
    logits, generator = logits_of(8, 300, device), torch.Generator(device)
    expected = torch.multinomial(processed(logits, top_k=40).softmax(1), 1, generator=generator.manual_seed(1))
    times = torch.empty_like(logits).exponential_(generator=generator.manual_seed(1))
    logits[7, 3] = math.nan
    speeds, is_sound = torch.ops.opweld.warp_logits(logits, top_k=40, times=times)
    assert speeds.argmax(1)[:7].equal(expected[:7, 0]) and is_sound.tolist() == [True] * 7 + [False]


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("temperature is of shape [3], but must be of shape [2]", {"temperature": torch.ones(3)}),
        ("seeds is torch.int32, but must be torch.int64", {"seeds": torch.ones(2).int()}),
        ("slots is None, but must be given just when counts is", {"counts": torch.ones(1, 8).int()}),
        ("penalties is given, but must be given just when counts is", {"penalties": torch.ones(2, 3)}),
        ("the vocabulary is 0, but must be from 1 to 1048576", {"logits": torch.ones(2, 0)}),
    ],
)
def test_refusals(message, change):
    with pytest.raises(TypeError if " is torch." in message else ValueError, match=re.escape(message)):
        opweld.sample_tokens(**call_of(torch.ones(2, 8), [{}, {}]) | change)
