"""A manager's life: streaming, cancelling, pausing, stopping, and a model that changes."""

import asyncio
import gc
import queue
import random
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from transformers.generation.continuous_batching.requests import RequestStatus

from opweld.engine.core import Engine
from opweld.engine.request import Request
from opweld.engine.runner import Runner
from opweld.hf.batching.manager import Manager
from tests.hf.batching.support import NO_EOS, alone, answer, batched, managing, pages_in_use, prompts_of, small
from tests.hf.support import notices, twins

pytestmark = [pytest.mark.newest, pytest.mark.usefixtures("uncompiled")]

(PROMPT,) = prompts_of(21)
ENDLESS = {"max_new_tokens": 200, "streaming": True, **NO_EOS}


@pytest.fixture
def pair(device):
    return twins("llama", device)


def settle(manager):
    """Waits until the engine has taken in every order."""
    with manager.pause():
        return pages_in_use(manager), len(manager.engine.requests)


def test_streaming_gives_each_token_once_and_in_order(pair):
    ours, plain = pair
    with ours.continuous_batching_context_manager(continuous_batching_config=small()) as manager:
        manager.add_request(PROMPT[:4], max_new_tokens=3, streaming=True)
        outputs = list(manager.request_id_iter(manager.add_request(PROMPT, "mine", 5, streaming=True)))
    (expected,) = alone(plain, [PROMPT], 5)
    assert [output.generated_tokens for output in outputs] == [expected[:count] for count in range(1, 6)]
    assert [output.status for output in outputs] == [RequestStatus.DECODING] * 4 + [RequestStatus.FINISHED]
    assert [len(output.generated_tokens) for output in manager] == [1, 2, 3]


def test_callers_in_many_threads_get_their_own_results(pair):
    ours, plain = pair
    prompts, results = prompts_of(*range(3, 11)), {}
    with managing(ours) as manager:
        threads = [threading.Thread(target=lambda p=p: results.update({len(p): answer(manager, p)})) for p in prompts]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert [results[len(prompt)].generated_tokens for prompt in prompts] == alone(plain, prompts, 6)


def test_a_handler_gets_even_what_came_before_it(pair):
    async def stream(manager):
        outputs, request_id = asyncio.Queue(), manager.add_request(PROMPT, max_new_tokens=4, streaming=True)
        answer(manager, [5], 2)
        manager.register_result_handler(request_id, outputs.put_nowait)
        return [len((await outputs.get()).generated_tokens) for _ in range(4)]

    with managing(pair[0]) as manager:
        assert asyncio.run(stream(manager)) == [1, 2, 3, 4]


@pytest.mark.parametrize("how", ["cancel", "leave its iterator", "close its event loop"])
def test_a_request_that_nobody_wants_frees_its_pages(pair, how, uncompiled):
    async def register(manager, request_id):
        manager.register_result_handler(request_id, lambda output: None)

    with managing(pair[0]) as manager:
        request_id = manager.add_request(PROMPT, **ENDLESS)
        outputs = manager.request_id_iter(request_id)
        next(outputs)
        with manager.pause():
            assert pages_in_use(manager)
            if how == "cancel":
                manager.cancel_request(request_id)
            elif how == "leave its iterator":
                outputs.close()
            else:
                asyncio.run(register(manager, request_id))
        answer(manager, [5], 3, **NO_EOS)
        assert settle(manager) == (0, 0)
        assert list(outputs) == []
        assert manager.get_result(timeout=0) is None


@pytest.mark.slow
def test_5000_requests_with_cancellations_leave_nothing_behind(device):
    ours, _ = twins("llama", device, num_hidden_layers=1)
    draw, held = random.Random(0), []
    with managing(ours, small(pages=150, tokens=256)) as manager:
        for wave in range(5):
            ids = manager.add_requests(prompts_of(*draw.choices(range(1, 9), k=1000), seed=wave), 2)
            assert manager.get_result(ids.pop(0)).error is None
            for request_id in ids[::2]:
                manager.cancel_request(request_id)
            assert all(manager.get_result(request_id).error is None for request_id in ids[1::2])
            assert settle(manager) == (0, 0)
            assert manager.get_result(timeout=0) is None
            gc.collect()
            objects = gc.get_objects()
            tensors = sum(
                each.untyped_storage().nbytes()
                for each in objects
                if type(each) is torch.Tensor and each.dim() == 4 and each.layout == torch.strided
            )
            held.append((sum(type(each) is Request for each in objects), tensors))
            del objects
    assert held[-1] == held[1]


def test_the_queue_has_a_limit_which_generate_batch_keeps_to(pair):
    config = small(max_queue_size=2, max_requests_per_batch=1)
    manager = pair[0].init_continuous_batching(continuous_batching_config=config)
    with pytest.raises(queue.Full, match="at most 3 requests"):
        manager.add_requests([[5]] * 4, 1)
    first, *_ = manager.add_requests([[5]] * 3, 1)
    with pytest.raises(ValueError, match="has not finished"):
        manager.add_request([5], first)
    manager.start()
    manager.stop()
    assert len(list(manager)) == 3
    assert len(batched(pair[0], [[5]] * 9, 1, config)) == 9


def test_a_hard_stop_fails_what_is_unfinished_and_the_manager_starts_again(pair):
    ours, plain = pair
    with managing(ours) as manager, manager.pause():
        request_id = manager.add_request(PROMPT, **ENDLESS | {"streaming": False})
        with pytest.raises(RuntimeError, match="within a pause"):
            manager.stop()
    assert "stopped before it had finished" in manager.get_result(request_id).error
    assert not manager.is_running()
    manager.start()
    assert [answer(manager, PROMPT).generated_tokens] == alone(plain, [PROMPT], 6)
    manager.stop()


def test_a_failure_halfway_fails_every_request_with_its_tokens_and_spoils_no_later_call(pair, monkeypatch, uncompiled):
    ours, plain = pair
    launch = Runner.launch

    def fail_later(runner, step):
        if len(uncompiled) == 4:
            raise torch.OutOfMemoryError("no room")
        return launch(runner, step)

    with monkeypatch.context() as patch, managing(ours) as manager:
        patch.setattr(Runner, "launch", fail_later)
        output = answer(manager, PROMPT, 9)
        assert "no room" in output.error
        assert [output.generated_tokens] == alone(plain, [PROMPT], 3)
        assert "no room" in answer(manager, PROMPT).error
        assert isinstance(manager.background_thread_status.fatal_error, torch.OutOfMemoryError)
    assert ours.config._attn_implementation == plain.config._attn_implementation
    assert batched(ours, [PROMPT], 9) == alone(plain, [PROMPT], 9)


def cache_of(manager):
    return weakref.ref(manager.engine._runner.cache.pools[0][0])


def test_a_pause_can_give_the_memory_back_and_loses_no_request(pair):
    ours, plain = pair
    with managing(ours) as manager:
        outputs = manager.request_id_iter(manager.add_request(PROMPT, **ENDLESS))
        next(outputs)
        cache = cache_of(manager)
        with manager.pause(release_memory=True) as released:
            assert released > 0
            assert cache() is None
        assert [list(outputs)[-1].generated_tokens] == alone(plain, [PROMPT], 200, **NO_EOS)


def test_the_cache_lasts_only_as_long_as_a_persistent_manager(pair, uncompiled):
    ours, _ = pair
    for _ in range(2):
        batched(ours, [PROMPT], 1, persistent_manager=True)
    assert uncompiled == [[21], [1]]
    cache = cache_of(ours.init_continuous_batching())
    ours.destroy_cached_continuous_batching_manager()
    assert cache() is None


def test_an_interrupted_call_leaves_nothing_in_the_next(pair, monkeypatch):
    ours, plain = pair

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Manager, "get_result", interrupt)
        batched(ours, prompts_of(3, 4, 5), 200, persistent_manager=True, **NO_EOS)
    assert batched(ours, [PROMPT], 4) == alone(plain, [PROMPT], 4)


def test_a_device_that_has_died_keeps_nobody_waiting(pair, monkeypatch):
    def die(*_):
        raise RuntimeError("device-side assert")

    manager = pair[0].init_continuous_batching(continuous_batching_config=small())
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "launch", die)
        patch.setattr(Engine, "release", die)
        patch.setattr(threading, "excepthook", lambda _: None)
        manager.start()
        manager.add_request(PROMPT)
        (output,) = manager
        manager.join()
    assert "device-side assert" in output.error


def test_a_manager_that_is_dropped_stops(pair):
    manager = pair[0].init_continuous_batching(continuous_batching_config=small())
    manager.start()
    answer(manager, PROMPT)
    cache, worker = cache_of(manager), manager.background_thread_status
    del manager
    worker.join(60)
    assert cache() is None


@pytest.mark.slow
def test_a_program_that_never_stops_its_manager_ends():
    script = (
        "import opweld, torch; from tests.models import tiny_model; torch.compiler.set_stance('force_eager');"
        "manager = opweld.accelerate(tiny_model('llama')).init_continuous_batching(); manager.start();"
        "manager.add_requests([[5]] * 9, 5000, streaming=True, eos_token_id=-1); manager.get_result()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@torch.no_grad()
def step_an_optimizer(model):
    for weight in model.parameters():
        weight.add_(weight.roll(1), alpha=0.5)


CHANGES = {
    "an optimizer's step": step_an_optimizer,
    "a write through .data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "one token's embedding": lambda model: model.model.embed_tokens.weight.data[PROMPT[19]].mul_(-1),
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "a cast": lambda model: model.double(),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_prefix_is_kept_between_requests_until_the_model_changes(pair, change, uncompiled):
    ours, plain = pair
    with managing(ours, small(return_logprobs=True)) as manager:
        answer(manager, PROMPT, 1)
        answer(manager, PROMPT, 1)
        for model in pair:
            CHANGES[change](model)
        output = answer(manager, PROMPT, 1)
    assert uncompiled == [[21], [1], [21]]
    expected = plain(torch.tensor([PROMPT], device=plain.device)).logits[0, -1].log_softmax(0).max().item()
    assert output.logprobs == pytest.approx([expected], abs=1e-4)


def test_a_prefix_from_other_weights_is_not_used_once_they_are_changed_back(pair, uncompiled):
    ours, plain = pair
    with managing(ours) as manager:
        answer(manager, [5], 1)
        for _ in range(2):
            CHANGES["a write through .data"](ours)
            output = answer(manager, PROMPT)
    assert [output.generated_tokens] == alone(plain, [PROMPT], 6)
    assert uncompiled.count([21]) == 2


def test_a_hook_sees_no_step_past_the_end(pair, caplog):
    ours, plain = pair
    calls, (tokens,) = [], alone(plain, [PROMPT], 3)
    ours.register_forward_hook(lambda *_: calls.append(1))
    with managing(ours) as manager:
        manager.warmup()
        calls.clear()
        assert answer(manager, PROMPT, 9, eos_token_id=tokens[-1]).generated_tokens == tokens
    assert len(calls) == 3
    assert "not compiled, since the model has a hook" in notices(caplog)[0]


@pytest.mark.slow
def test_threads_that_end_can_be_the_first_to_accelerate_and_to_compile():
    script = """
import gc, threading, torch, opweld
from tests.models import tiny_model
def work():
    opweld.accelerate(tiny_model("llama", num_hidden_layers=1))
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(3))
    torch.compiler.reset()
for _ in range(3):
    (thread := threading.Thread(target=work)).start()
    thread.join()
    gc.collect()
work()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_the_callers_modes_do_not_reach_the_engine(pair, device):
    ours, plain = pair
    managed = ours.continuous_batching_context_manager(continuous_batching_config=small())
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16), managed as manager:
        output = answer(manager, PROMPT)
    assert [output.generated_tokens] == alone(plain, [PROMPT], 6)
