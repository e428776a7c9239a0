"""One rank over NCCL, in the test's own process."""

import copy
import gc

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import opweld
from opweld.distributed import fused_moe
from opweld.graph_passes.recording import recorded_rewrites
from tests.distributed.layer import assert_equals_one_process, whole_layer, with_gradients
from tests.distributed.ranks import gathered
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


def accumulated_gradients(model, batches):
    for tokens in batches:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    return [gathered(each.grad) for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize("kind", ["mlp", "lora", "fp8"])
@pytest.mark.parametrize("way", ["DDP", "FSDP2"])
def test_an_accelerated_model_trains_under_default_settings(group, way, kind):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().train()
    if kind == "lora":
        plain = peft.get_peft_model(plain, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    ours = opweld.accelerate(copy.deepcopy(plain), options={"opweld.precision": "fp8"} if kind == "fp8" else None)
    for module in (*ours.get_decoder().layers, ours) if way == "FSDP2" else ():
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cuda"))
    batches = torch.randint(config.vocab_size, (2, 2, 2048), device="cuda")
    with recorded_rewrites() as report:
        found = accumulated_gradients(DistributedDataParallel(ours) if way == "DDP" else ours, batches)
    assert report.fused[kind], report
    # Rounding through two layers alone parts eager's gradients from float32's, so that sets the bound.
    exact, rounded = accumulated_gradients(copy.deepcopy(plain).float(), batches), accumulated_gradients(plain, batches)
    error, eagers = (distance(each, exact) for each in (found, rounded))
    assert error < (0.2 if kind == "fp8" else 1.5 * eagers)


def distance(tensors, expected):
    actual, expected = (torch.cat([each.flatten().float() for each in group]) for group in (tensors, expected))
    return ((actual - expected).norm() / expected.norm()).item()
