"""`generate()` launches a step before it knows that it may stop, and nobody can tell."""

import pytest
import torch

from opweld.hf.generation import stopping
from tests.hf.support import prompt, twins

pytestmark = pytest.mark.newest

PROMPT, LAST = 9, 5


@pytest.fixture(autouse=True)
def _late_on_any_device(monkeypatch, device):
    monkeypatch.setattr(stopping, "DEVICES", (device,))


class Witness:
    """Notes each callback of a call, in order, and stops the call once it has streamed `LAST` tokens."""

    def __init__(self):
        self.events, self.streamed = [], 0

    def put(self, tokens):
        self.events.append(("put", tokens.tolist()))
        self.streamed += 1

    def end(self):
        self.events.append("end")

    def process(self, tokens, scores):
        self.events.append(("process", tokens.tolist()))
        return scores

    def allow(self, row, tokens):
        self.events.append(("allow", row, tokens.tolist()))
        return list(range(3, 100))

    def judge(self, tokens, scores, **_):
        self.events.append(("judge", tokens.tolist()))
        return torch.full((len(tokens),), self.streamed >= LAST, device=tokens.device)

    @property
    def settings(self):
        lists = {"logits_processor": [self.process], "stopping_criteria": [self.judge]}
        return {"streamer": self, "prefix_allowed_tokens_fn": self.allow, **lists}


def observe(model, device, new):
    witness = Witness()
    torch.manual_seed(0)
    tokens = model.generate(**prompt(PROMPT, device, new=new), do_sample=True, **witness.settings)
    return tokens.tolist(), witness.events, torch.rand(3, device=device).tolist()


@pytest.mark.parametrize(("new", "launched"), [(12, LAST + 1), (LAST, LAST), (3, 3), (1, 1)])
def test_callbacks_and_the_generator_see_what_they_do_in_transformers(new, launched, steps, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    assert observe(ours, device, new) == observe(plain, device, new)
    assert len(steps) == launched


def test_rows_end_at_their_own_tokens(steps, device):
    ours, plain = twins("llama", device, num_hidden_layers=1)
    inputs = prompt(PROMPT, device, new=12) | {"min_new_tokens": 0}
    endless = plain.generate(**inputs, eos_token_id=None)
    inputs["eos_token_id"] = [int(endless[0, PROMPT + 1]), int(endless[1, PROMPT + 4])]
    expected = plain.generate(**inputs)
    assert torch.equal(ours.generate(**inputs), expected)
    assert len(steps) == expected.shape[1] - PROMPT + 1


def wrap_forward(module, calls):
    forward = module.forward
    module.forward = lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)


@pytest.mark.parametrize(
    "watch",
    [
        lambda model, calls: model.register_forward_hook(lambda *_: calls.append(1)),
        lambda model, calls: wrap_forward(model.lm_head, calls),
    ],
    ids=["a hook on the model", "a wrapped layer"],
)
def test_no_step_too_many_is_launched_where_it_would_be_seen(watch, steps, device):
    ours, _ = twins("llama", device, num_hidden_layers=1)
    observe(ours, device, 12)
    watch(ours, calls := [])
    observe(ours, device, 12)
    assert len(calls) == LAST and len(steps) == 2 * LAST + 1


def test_no_step_is_launched_past_a_table_of_positions(steps, device):
    ours, plain = twins("gpt2", device, n_layer=1, n_positions=PROMPT + LAST - 1)
    assert observe(ours, device, 12) == observe(plain, device, 12)
    assert len(steps) == LAST


@pytest.mark.gpu
def test_from_a_cuda_graph(recordings):
    ours, plain = twins("llama", "cuda", num_hidden_layers=1)
    for _ in range(2):
        assert observe(ours, "cuda", 12) == observe(plain, "cuda", 12)
    assert len(recordings) == 1
