"""One rank over NCCL, in the test's own process."""

import gc

import pytest
import torch
import torch.distributed as dist

import opweld
from opweld.distributed import fused_moe
from tests.distributed.layer import assert_equals_one_process, whole_layer, with_gradients
from tests.distributed.test_all_to_all import CAPACITY, closed_form, round_trip, routed
from tests.graph_passes.harness import assert_graphs_were_recorded, replaying

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    store = tmp_path_factory.mktemp("nccl") / "store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", f"file://{store}", world_size=1, rank=0, device_id=torch.device("cuda", 0))
        yield dist.group.WORLD
        # NCCL waits for every CUDA graph that holds one of its collectives.
        torch.compiler.reset()
        gc.collect()
        dist.destroy_process_group()


def on_gpu(tensors):
    return {name: tensor.cuda() for name, tensor in tensors.items()}


@pytest.mark.parametrize("capacity", [None, 300])
@pytest.mark.parametrize("tokens", [0, 9, 300])
def test_results_and_gradients_equal_one_process(group, tokens, capacity):
    assert_equals_one_process(fused_moe, group, (tokens,), device="cuda", capacity=capacity)


def test_dispatch_and_combine_equal_the_closed_form(group):
    own = on_gpu(routed(0, CAPACITY, 3, torch.float16, distinct=False))
    torch.testing.assert_close(round_trip(**own, group=group), closed_form(**own), rtol=1e-2, atol=5e-3)


def test_with_a_capacity_the_host_never_waits(group):
    layer = on_gpu(whole_layer(9, 4, torch.bfloat16))
    with_gradients(fused_moe, layer, layer["x"], capacity=9)  # Loading a kernel may wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = with_gradients(fused_moe, layer, layer["x"], capacity=9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual["out"], with_gradients(opweld.fused_moe, layer, layer["x"])["out"])


def test_a_cuda_graph_replays_on_new_routing(group):
    layer, graph = on_gpu(whole_layer(9, 4)), torch.cuda.CUDAGraph()
    fused_moe(**layer, capacity=12)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured = fused_moe(**layer, capacity=12)
    for seed in (1, 2):
        for name, tensor in whole_layer(9, 4, seed=seed).items():
            layer[name].copy_(tensor)
        graph.replay()
        torch.testing.assert_close(captured, opweld.fused_moe(**layer))
    graph.reset()


@torch.no_grad()
def test_the_backend_records_it(group):
    compiled = replaying(fused_moe)
    for seed in range(4):
        layer = on_gpu(whole_layer(9, 4, seed=seed))
        torch.testing.assert_close(compiled(**layer, capacity=12), opweld.fused_moe(**layer))
    assert_graphs_were_recorded()
