"""A cache that `generate()` returns, or is given, behaves as transformers' own does."""

import copy
import io
from pathlib import Path

import hypothesis
import pytest
import torch
import transformers
from hypothesis import stateful
from hypothesis import strategies as st

import opweld
from opweld.hf import cache as caches
from tests.custom_ops.drawing import EFFORT
from tests.graph_passes.harness import ALWAYS, assert_close, ops_run
from tests.hf.support import DETAILS, QUANTIZABLE, assert_generates_alike, notices, prompt, twins
from tests.models import VOCABULARY


@pytest.fixture(autouse=True)
def _small_capacities(monkeypatch):
    monkeypatch.setattr(caches, "_LEAST_CAPACITY", 16)


def next_turn(model, turn, reply, **settings):
    history = torch.cat((turn.sequences, reply), 1)
    settings = {"attention_mask": torch.ones_like(history), "past_key_values": turn.past_key_values} | settings
    return model.generate(history, **settings, min_new_tokens=3, max_new_tokens=3, **DETAILS)


class Conversation(stateful.RuleBasedStateMachine):
    """Two models are put through the same uses of their caches. Each cache holds all of `tokens` but the last."""

    def __init__(self, models, crops):
        super().__init__()
        self.models, self.crops = models, crops
        self.generator = torch.Generator().manual_seed(0)

    def draw(self, batch, count):
        return torch.randint(3, VOCABULARY, (batch, count), generator=self.generator).to(self.models[0].device)

    def generate(self, given, new, inference=False, **settings):
        settings |= {"attention_mask": self.mask, "max_new_tokens": new, "eos_token_id": None, **DETAILS}
        results = []
        for model, cache in zip(self.models, self.caches, strict=True):
            # transformers' own states could not be updated outside inference mode afterwards.
            with torch.inference_mode(inference and model is self.models[0]):
                results.append(model.generate(given, past_key_values=cache, **settings))
            assert cache is None or results[-1].past_key_values is cache
        assert_close(*([result.sequences, *result.logits] for result in results))
        self.caches = [result.past_key_values for result in results]
        self.append(results[1].sequences[:, given.shape[1] :])

    def append(self, tokens):
        self.tokens, self.mask = torch.cat((self.tokens, tokens), 1), torch.cat((self.mask, torch.ones_like(tokens)), 1)

    def select(self, rows):
        self.tokens, self.mask = self.tokens[rows], self.mask[rows]

    @stateful.initialize(batch=st.integers(1, 2), length=st.integers(4, 14), inference=st.booleans())
    def start(self, batch, length, inference):
        self.tokens, self.caches = self.draw(batch, length), [None, None]
        self.mask = torch.ones_like(self.tokens)
        self.mask[1:, :2] = 0
        self.generate(self.tokens, 2, inference)

    @stateful.rule(reply=st.integers(0, 20), new=st.integers(1, 4), only_new=st.booleans(), inference=st.booleans())
    def take_a_turn(self, reply, new, only_new, inference):
        self.append(self.draw(len(self.tokens), reply))
        self.generate(self.tokens[:, -1 - reply :] if only_new else self.tokens, new, inference)

    @stateful.precondition(lambda self: self.crops and len(self.tokens) == 1)
    @stateful.rule()
    def look_up_the_prompt(self):
        self.append(self.tokens[:, :3])
        self.generate(self.tokens, 4, prompt_lookup_num_tokens=2)
        # Some releases give the drafts' first call the whole history again, and so leave a cache that fits nothing.
        lengths = [cache.get_seq_length() for cache in self.caches]
        assert lengths[0] == lengths[1]
        if lengths[0] != self.tokens.shape[1] - 1:
            self.start(1, 5, False)

    @stateful.rule(count=st.integers(1, 20))
    def call_the_model(self, count):
        self.append(self.draw(len(self.tokens), count))
        positions = (self.mask.cumsum(1) - 1)[:, -1 - count : -1]
        inputs = {"input_ids": self.tokens[:, -1 - count : -1], "attention_mask": self.mask[:, :-1]}
        with torch.no_grad():
            pairs = zip(self.models, self.caches, strict=True)
            assert_close(*([model(**inputs, position_ids=positions, past_key_values=c).logits] for model, c in pairs))

    @stateful.precondition(lambda self: self.crops and self.tokens.shape[1] > 7)
    @stateful.rule(count=st.integers(1, 3))
    def crop(self, count):
        for cache in self.caches:
            cache.crop(-count)
        self.tokens, self.mask = self.tokens[:, :-count], self.mask[:, :-count]

    @stateful.precondition(lambda self: self.crops and len(self.tokens) < 3)
    @stateful.rule()
    def repeat(self):
        for cache in self.caches:
            cache.batch_repeat_interleave(2)
        self.select(torch.arange(len(self.tokens)).repeat_interleave(2))

    @stateful.precondition(lambda self: self.crops)
    @stateful.rule()
    def keep_the_last_row(self):
        rows = torch.tensor([len(self.tokens) - 1])
        for cache in self.caches:
            cache.batch_select_indices(rows)
        self.select(rows)

    @stateful.rule()
    def reorder(self):
        rows = torch.arange(len(self.tokens)).flip(0)
        for cache in self.caches:
            cache.reorder_cache(rows)
        self.select(rows)

    @stateful.rule(through_a_file=st.booleans())
    def copy(self, through_a_file):
        torch.save(self.caches, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.caches = saved if through_a_file else copy.deepcopy(self.caches)

    @stateful.rule()
    def serve_someone_else(self):
        self.models[0].generate(self.draw(len(self.tokens), 5), max_new_tokens=2)

    @stateful.rule()
    def fail_halfway(self):
        def fail(tokens, scores):
            if tokens.shape[1] > self.tokens.shape[1]:
                raise torch.OutOfMemoryError
            return scores

        settings = {"attention_mask": self.mask, "max_new_tokens": 100, "eos_token_id": None}
        with pytest.raises(torch.OutOfMemoryError):
            self.models[0].generate(self.tokens, past_key_values=self.caches[0], logits_processor=[fail], **settings)

    @stateful.invariant()
    def agree(self):
        ours, theirs = self.caches
        assert ours.get_seq_length() == theirs.get_seq_length() == self.tokens.shape[1] - 1
        if isinstance(theirs.get_seq_length(), int):
            assert isinstance(ours.get_seq_length(), int)
        assert list(map(type, (ours, *ours.layers))) == list(map(type, (theirs, *theirs.layers)))
        shapes = [[layer.keys.shape for layer in cache.layers if hasattr(layer, "keys")] for cache in self.caches]
        assert shapes[0] == shapes[1]


@pytest.mark.newest
@pytest.mark.parametrize(
    ("family", "format", "crops"),
    [
        ("llama", "16-bit", True),
        ("gemma2", "16-bit", False),  # transformers cannot crop a full window, or a state.
        ("qwen3_5_text", "16-bit", False),
        ("llama", "int8-group64", True),
        ("llama", "fp8", True),
    ],
)
def test_any_sequence_of_uses(family, format, crops, steps, device):
    if format == "16-bit":
        models = twins(family, device)
    else:  # No cache of transformers' rounds alike. The second model runs on the kept cache alone, for its hook.
        models = [twins(family, device, format, **QUANTIZABLE)[0] for _ in range(2)]
        models[1].lm_head.register_forward_hook(lambda *_: None)
    machine = hypothesis.seed(0)(lambda: Conversation(models, crops))
    settings = hypothesis.settings(
        max_examples=round(12 * EFFORT),
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    stateful.run_state_machine_as_test(machine, settings=settings)
    assert max(steps) > 1 == min(steps)


def test_a_cache_that_has_to_grow_runs_through_inductor(device):
    models = twins("llama", device, options=ALWAYS, num_hidden_layers=1)
    turns = assert_generates_alike(*models, **prompt(9, device))
    reply = prompt(12, device)["input_ids"]
    assert_close(*(next_turn(*pair, reply).logits for pair in zip(models, turns, strict=True)))
    assert models[0]._opweld_generation.spare[1].capacity == 32


@torch.no_grad()
def test_a_mask_that_is_dynamic_in_both_lengths(device):
    """As `torch.compile` of a model meets it, with a second cache of another size."""

    def attend(q, k, start):
        mask = torch.arange(k.shape[2], device=device) <= torch.arange(q.shape[2], device=device)[:, None] + start
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask[None, None].clone())

    inputs = [x.to(device) for x in (torch.randn(1, 2, 20, 16), torch.randn(1, 2, 33, 16), torch.tensor(3))]
    compiled = torch.compile(attend, backend="opweld", options=ALWAYS, dynamic=True)
    assert_close([compiled(*inputs)], [attend(*inputs)])
    assert "flash_attention" in ops_run(compiled, *inputs)


@pytest.mark.newest
@pytest.mark.parametrize("with_config", [True, False])
def test_the_callers_own_cache_is_accelerated(with_config, steps, device):
    models, results = twins("gemma2", device), []
    for model in models:
        cache = transformers.DynamicCache(config=model.config if with_config else None)
        turn = model.generate(**prompt(12, device, batch=1), past_key_values=cache, **DETAILS)
        assert turn.past_key_values is cache
        results.append(next_turn(model, turn, turn.sequences[:, :4]).logits)
    assert_close(*results)
    assert steps == [12, 1, 1, 1, 5, 1, 1]


@pytest.mark.newest
def test_an_unquantized_cache_stays_so_and_says_so(steps, device, caplog):
    ours, plain = twins("llama", device, "int8-group64", **QUANTIZABLE)
    inputs = prompt(9, device) | DETAILS
    results = [model.generate(**inputs, past_key_values=transformers.DynamicCache()) for model in (ours, plain)]
    assert_close(*(result.logits for result in results))
    assert steps and ["and not the format 'int8-group64'" in notice for notice in notices(caplog)] == [True]


@pytest.mark.newest
def test_a_quantized_cache_serves_the_model_itself_until_it_is_restored(steps, device):
    model, _ = twins("llama", device, "rk8v4", **QUANTIZABLE)
    first = model.generate(**prompt(9, device, batch=1), **DETAILS)
    assert model(first.sequences[:, -1:], past_key_values=first.past_key_values).logits.isfinite().all()
    with pytest.raises(AttributeError, match="reads a quantised cache"):
        opweld.restore(model)(first.sequences[:, -1:], past_key_values=first.past_key_values)


def test_without_memory_for_a_copy_the_caller_gets_the_steps_own(steps, device, monkeypatch):
    def refuse(layer):
        raise torch.OutOfMemoryError

    models = twins("qwen3_5_text", device)
    with monkeypatch.context() as patch:
        patch.setattr(caches, "_unshare", refuse)
        turns = assert_generates_alike(*models, **prompt(9, device, batch=1))
    models[0].generate(**prompt(7, device, batch=1))
    assert_close(*(next_turn(*pair, turns[0].sequences[:, :2]).logits for pair in zip(models, turns, strict=True)))


@pytest.mark.newest
def test_a_failed_growth_leaves_the_kept_cache_as_it_was(steps, device, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    models = twins("llama", device)
    turns = assert_generates_alike(*models, **prompt(9, device, batch=1))
    reply = prompt(12, device, batch=1)["input_ids"]
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(caches.Layer, "grow", refuse)
        next_turn(models[0], turns[0], reply)
    assert_close(*(next_turn(*pair, reply).logits for pair in zip(models, turns, strict=True)))


@pytest.mark.newest
def test_deepseek_v4s_cache_grows_and_is_rearranged(steps, device):
    """transformers' own cannot take several tokens at once in every release, so each result is a prefill's."""
    ours, plain = twins("deepseek_v4", device)
    with torch.inference_mode():
        first = ours.generate(**prompt(9, device, batch=1), **DETAILS)
    cache, reply = first.past_key_values, prompt(30, device, batch=1)["input_ids"]
    assert type(cache.get_seq_length()) is int
    cache.batch_repeat_interleave(2)
    history = torch.cat((first.sequences, reply), 1).repeat(2, 1)
    history[1, -9:] = history[0, :9]
    mask = torch.ones_like(history)
    mask[:, :2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        expected = plain(history, attention_mask=mask, position_ids=positions, use_cache=False).logits
        inputs = {"attention_mask": mask[:, :-3], "position_ids": positions[:, 12:-3], "past_key_values": cache}
        assert_close([ours(history[:, 12:-3], **inputs).logits], [expected[:, 12:-3]])
    cache.batch_select_indices(torch.tensor([1]))
    last = ours.generate(history[1:], attention_mask=mask[1:], past_key_values=cache, max_new_tokens=1, **DETAILS)
    assert_close(last.logits, [expected[1:, -1]])
    assert steps[-1] == 3 and last.past_key_values is cache and cache.get_seq_length() == history.shape[1]
    with pytest.raises(RuntimeError, match="cannot be cropped"):
        cache.crop(-1)


@pytest.mark.newest
def test_a_model_and_a_cache_that_were_pickled_in_format_version_1(steps):
    """The model is quantised, and accelerated with a quantised cache and `loss_only`. The file is never rewritten."""
    saved = torch.load(Path(__file__).parents[1] / "pickled" / "opweld-v1.pt", weights_only=False)
    model, history = saved["model"], saved["history"]
    assert saved["cache"].get_seq_length() == 12
    if not transformers.__version__.startswith("5.17."):
        pytest.skip("transformers' own modules run only in the release that pickled them")
    settings = {"attention_mask": torch.ones_like(history), "min_new_tokens": 4, "max_new_tokens": 4, **DETAILS}
    for cache in (saved["cache"], None):
        assert_close(model.generate(history, past_key_values=cache, **settings).logits, saved["logits"].unbind())
    assert steps == [1, 1, 1, 1, 13, 1, 1, 1]
    assert model(history, labels=history).logits is None
    assert opweld.restore(model)(history, labels=history).logits is not None
    assert vars(model).keys().isdisjoint({"generate", "forward"})
