import contextlib
import dataclasses
import random

import torch
from transformers import ContinuousBatchingConfig

from tests.models import VOCABULARY

_PAGE = (
    "page_size"
    if "page_size" in {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    else "block_size"
)
NO_EOS = {"eos_token_id": -1}


def small(pages=64, page_size=4, tokens=32, **settings):
    return ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=tokens, **{_PAGE: page_size}, **settings)


def prompts_of(*lengths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def mixed_prompts():
    *others, long = prompts_of(1, 5, 19, 40)
    return [*others, long, long, [*long[:30], 7, 8]]


def alone(model, prompts, new, **settings):
    """Each prompt's tokens from plain `generate()`."""
    rows = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    settings |= {"max_new_tokens": new, "do_sample": False}
    return [
        model.generate(row, attention_mask=torch.ones_like(row), **settings)[0, row.shape[1] :].tolist() for row in rows
    ]


def batched(model, prompts, new, config=None, **settings):
    outputs = model.generate_batch(
        prompts, continuous_batching_config=config or small(), max_new_tokens=new, **settings
    )
    assert not (errors := [output.error for output in outputs.values() if output.error is not None]), errors
    return [output.generated_tokens for output in outputs.values()]


@contextlib.contextmanager
def managing(model, config=None):
    manager = model.init_continuous_batching(continuous_batching_config=config or small())
    manager.start()
    try:
        yield manager
    finally:
        manager.stop(hard_stop=True)


def answer(manager, prompt, new=6, **settings):
    return manager.get_result(manager.add_request(prompt, max_new_tokens=new, **settings), timeout=300)


def pages_in_use(manager):
    return sum(pool.size - pool.free for pool in manager.engine.scheduler.tables.pools)
