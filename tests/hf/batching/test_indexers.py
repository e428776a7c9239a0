"""An indexer keeps its keys on the pages, beside the latents that it chooses among."""

import copy
import sys

import pytest
import torch
import transformers

import opweld
from opweld.hf.indexed_cache import KEEPS_LATENTS
from tests.graph_passes.harness import ALWAYS
from tests.hf.batching.support import NO_EOS, alone, batched, mixed_prompts, prompts_of, small
from tests.hf.support import notices, twins
from tests.marks import slow_among
from tests.models import INDEXED, VOCABULARY, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.skipif(not KEEPS_LATENTS, reason="this release caches no latents")]


@pytest.mark.parametrize("family", INDEXED)
def test_the_same_tokens_with_chunks_shared_prefixes_and_preemption(family, steps, device, caplog):
    ours, plain = twins(family, device)
    prompts = mixed_prompts()
    assert plain.config.index_topk < max(map(len, prompts)) // 2
    expected = alone(plain, prompts, 8, **NO_EOS)
    for config in (small(), small(pages=14, tokens=9)):
        assert batched(ours, prompts, 8, config, **NO_EOS) == expected
    assert not notices(caplog)


@pytest.mark.parametrize("family", slow_among(INDEXED, {"deepseek_v32"}))
def test_a_wider_block_table_is_recorded_and_compiles_nothing(family, recorder, replays, device, monkeypatch):
    monkeypatch.setattr("opweld.engine.batch._LEAST_TABLE", 2)
    ours, plain = twins(family, device)
    for prompts in (prompts_of(3, 5), prompts_of(40, 70, 9)):
        assert batched(ours, prompts, 6, small(tokens=64), **NO_EOS) == alone(plain, prompts, 6, **NO_EOS)
    assert len(recorder.graphs) == 2 and replays
    assert len(recorder.calls("sparse_mla")) == 4 and recorder.calls("lightning_indexer")


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_kernels")
def test_through_inductor(device):
    ours, plain = twins("glm_moe_dsa", device)
    assert batched(ours, mixed_prompts(), 6, **NO_EOS) == alone(plain, mixed_prompts(), 6, **NO_EOS)


def first_key_too(select):
    return lambda *args, **kwargs: torch.nn.functional.pad(select(*args, **kwargs), (0, 1))


def all_but_the_first(select):
    def choose(scores, *args, **kwargs):
        is_first = torch.arange(scores.shape[-1], device=scores.device) == 0
        return select(scores.masked_fill(is_first, -torch.inf), *args, **kwargs)

    return choose


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (first_key_too, "other keys than its indexer's top-k"),
        (all_but_the_first, "mask is not causal"),
        (
            lambda select: lambda scores, *args, **kwargs: select(scores * -1, *args, **kwargs),
            "weighted sum over heads",
        ),
    ],
)
def test_an_indexer_that_does_otherwise_is_refused(change, reason, monkeypatch, caplog):
    model = tiny_model("deepseek_v32")
    modeling = sys.modules[type(model).__module__]
    monkeypatch.setattr(modeling, "select_indexer_tokens", change(modeling.select_indexer_tokens))
    assert not opweld.accelerate(model, options=ALWAYS)._opweld_batching._can_run()
    assert reason in notices(caplog)[0]


@pytest.mark.gpu
def test_deepseeks_sizes_with_default_settings(recordings):
    """Past 2,048 tokens the indexer drops keys. In bfloat16 a near tie may go either way, so tokens may differ."""
    config = transformers.DeepseekV32Config(
        num_hidden_layers=2, first_k_dense_replace=2, hidden_size=1024, intermediate_size=2048, vocab_size=VOCABULARY
    )
    with torch.device("cuda"):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ours, prompts = opweld.accelerate(copy.deepcopy(plain)), prompts_of(2500, 7, 300)
    settings = small(pages=128, page_size=64, tokens=1024, return_logprobs=True)
    for _ in range(2):
        outputs = ours.generate_batch(prompts, continuous_batching_config=settings, max_new_tokens=8, **NO_EOS)
        for prompt, output in zip(prompts, outputs.values(), strict=True):
            tokens = torch.tensor([prompt + output.generated_tokens], device="cuda")
            with torch.no_grad():
                expected = plain(tokens[:, :-1], logits_to_keep=8).logits[0].float().log_softmax(1)
            actual = torch.tensor(output.logprobs, device="cuda")
            torch.testing.assert_close(actual, expected.gather(1, tokens[0, -8:, None])[:, 0], atol=0.05, rtol=0)
    assert recordings
