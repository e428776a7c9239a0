"""Models under DDP, FSDP2 and transformers' parallel plans: the rewrites fire, and all equals one eager process."""

import contextlib
import os
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import opweld
from opweld.graph_passes import backend, policy
from opweld.graph_passes.compat.inductor_internals import Inductor
from opweld.graph_passes.cudagraphs.stepping import step_of
from tests.distributed.ranks import gathered, mesh_of
from tests.graph_passes.harness import ALWAYS, assert_close, ops_run
from tests.models import VOCABULARY, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once, pytest.mark.no_device]

LAYER_SITES = Counter(norm=3, rope=1, attention=1, router=1, moe=1)
EVERY_SITE = LAYER_SITES + Counter(embedding=1, linear=1)


@contextlib.contextmanager
def recorded():
    """The real backend, with AOTAutograd alone in place of Inductor, whose C++ would take most of the time."""
    record = SimpleNamespace(fused=Counter(), reasons=[], graphs=0)

    def rewrite(module, options, rewrite=backend.rewrite):
        report = rewrite(module, options)
        record.fused += report.fused
        record.reasons += [site.reason for site in report.declined]
        return report

    def without_code(self, module, inputs):
        record.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    with mock.patch.object(backend, "rewrite", rewrite), mock.patch.object(Inductor, "compile", without_code):
        yield record


def compiled(model, **settings):
    return torch.compile(model, backend="opweld", options=ALWAYS, **settings)


def one_layer(family, **settings):
    return tiny_model(family, num_hidden_layers=1, use_cache=False, **settings).train()


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten())


def gradients_of(model):
    return [gathered(parameter.grad) for parameter in model.parameters()]


def train_on_a_share(group, wrap):
    """Each rank takes one sequence, and the mean of their gradients must be those of the whole batch."""
    alone, model = one_layer("mixtral"), one_layer("mixtral")
    tokens = torch.randint(VOCABULARY, (group.size(), 20))
    loss_of(alone, tokens).backward()
    with recorded() as record:
        wrapped = wrap(model)  # DDP reduces no gradient once it is gone.
        loss_of(wrapped, tokens[group.rank(), None]).backward()
    assert_close(gradients_of(model), gradients_of(alone))
    return record


def with_small_buckets(model, group):
    """Every weight fills a bucket, as it does in a large model."""
    return DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)


small_first_bucket = mock.patch.object(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1)


@small_first_bucket
def under_ddp(group):
    return train_on_a_share(group, lambda model: compiled(with_small_buckets(model, group)))


def test_under_ddp_no_site_is_cut_between_buckets(ranks):
    for record in ranks.run(2, under_ddp):
        assert (record.fused, record.reasons) == (EVERY_SITE, [])
        assert record.graphs > 3


@small_first_bucket
@mock.patch.dict(os.environ, OPWELD_POLICY="always")
def explained_under_ddp(group):
    report = opweld.explain(with_small_buckets(one_layer("qwen3_5_text"), group), torch.randint(VOCABULARY, (1, 20)))
    return report.fused, report.graphs


def test_under_ddp_explain_sees_one_graph_and_the_delta_rule_is_captured(ranks):
    ((fused, graphs),) = ranks.run(1, explained_under_ddp)
    assert fused["gated_delta"] == fused["conv"] == graphs == 1


def under_fsdp(group):
    def wrap(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh_of(group))
        return compiled(model)

    return train_on_a_share(group, wrap)


def test_under_fsdp2(ranks):
    for record in ranks.run(2, under_fsdp):
        assert (record.fused, record.reasons) == (LAYER_SITES + Counter(linear=1), [])


@small_first_bucket
def accelerated(group, way, checkpoints):
    alone, model = (tiny_model("llama", use_cache=False).train() for _ in range(2))
    tokens = torch.randint(VOCABULARY, (group.size(), 20))
    own = tokens[group.rank(), None]
    if checkpoints:
        model.gradient_checkpointing_enable()
    with recorded() as record:
        opweld.accelerate(model, options=ALWAYS)
        for module in (*model.model.layers, model) if way == "FSDP2" else ():
            fully_shard(module, mesh=mesh_of(group))
        wrapped = with_small_buckets(model, group) if way == "DDP" else model
        for _ in range(2):
            alone(tokens, labels=tokens).loss.backward()
            wrapped(own, labels=own).loss.backward()
    assert_close(gradients_of(model), gradients_of(alone))
    return record


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("way", ["DDP", "FSDP2"])
def test_an_accelerated_model_accumulates_gradients(way, checkpoints, ranks):
    for record in ranks.run(2, accelerated, way, checkpoints):
        assert record.fused["attention"] == record.fused["mlp"] == record.fused["cross_entropy"] == 1, record


def in_fp8_under_fsdp(group):
    alone, model = (tiny_model("llama", num_hidden_layers=1).train() for _ in range(2))
    model.load_state_dict(alone.state_dict())
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(group))
    tokens = torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
    with recorded() as record:
        options = ALWAYS | {"opweld.precision": "fp8"}
        torch.compile(model, backend="opweld", options=options)(tokens, labels=tokens).loss.backward()
    alone(tokens, labels=tokens).loss.backward()
    found = torch.cat([each.grad.full_tensor().flatten() for each in model.parameters()])
    expected = torch.cat([each.grad.flatten() for each in alone.parameters()])
    return record.fused["fp8"], ((found - expected).norm() / expected.norm()).item()


def test_fp8_under_fsdp2(ranks):
    for sites, error in ranks.run(2, in_fp8_under_fsdp):
        assert sites == 4 and 0.01 < error < 0.2


def by_plan(group, folder, expert_parallel, trains):
    plan = DistributedConfig(tp_size=group.size(), enable_expert_parallel=expert_parallel)
    alone = AutoModelForCausalLM.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)
    layer = model.model.layers[0]
    assert isinstance(layer.mlp.experts.down_proj if expert_parallel else layer.self_attn.q_proj.weight, DTensor)
    tokens = torch.randint(VOCABULARY, (2, 20))
    with recorded() as record, torch.set_grad_enabled(trains):
        # Newer releases exchange tokens in training, and read their counts on the host.
        actual, expected = compiled(model, fullgraph=not expert_parallel)(tokens).logits, alone(tokens).logits
    assert_close([actual], [expected])
    if trains:
        for logits in (actual, expected):
            F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        assert_close(gradients_of(model), gradients_of(alone))
    return record


@pytest.mark.parametrize(
    ("family", "expert_parallel", "trains"),
    [("mixtral", False, True), ("mixtral", False, False), ("gpt_oss", True, True)],
)
def test_under_the_plans_of_transformers(ranks, tmp_path, family, expert_parallel, trains):
    one_layer(family).save_pretrained(tmp_path)
    for record in ranks.run(2, by_plan, tmp_path, expert_parallel, trains):
        # Releases differ in whether a plan shards the table, which is then no site of ours.
        assert record.fused - Counter(embedding=1) == LAYER_SITES + Counter(linear=int(expert_parallel))
        # In inference, q, k and v would share a launch, but each takes its weight's shard after the last is used.
        assert all("before all of its operands" in reason and not trains for reason in record.reasons)


def with_our_experts(group, folder):
    plan = DistributedConfig(tp_size=group.size(), enable_expert_parallel=True)
    alone = AutoModelForCausalLM.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan, experts_implementation="opweld")
    tokens = torch.randint(VOCABULARY, (2, 20))
    assert "fused_moe_backward" in ops_run(lambda: loss_of(model, tokens).backward())
    loss_of(alone, tokens).backward()
    assert_close(gradients_of(model), gradients_of(alone))


def test_our_experts_implementation_under_an_expert_parallel_plan(ranks, tmp_path):
    one_layer("gpt_oss").save_pretrained(tmp_path)
    ranks.run(2, with_our_experts, tmp_path)


def block(x, gain, cos, sin, mask):
    """Heads or sequences stay where they are throughout."""
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
    q = x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin
    out = torch.softmax(q @ x.mT * 0.3 + mask, -1) @ x
    return F.silu(out) * x.sin()


def on_dtensors(group, dim):
    """DTensor's own matmul can split heads only in a batch of one."""
    x, gain = torch.randn(2 - dim, 2, 5, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    operands = [x, gain, *torch.randn(2, 5, 8), torch.randn(1, 1, 5, 5)]
    mesh, placements = mesh_of(group), [Shard(dim), *[Replicate()] * 4]
    spread = [distribute_tensor(each, mesh, [place]) for each, place in zip(operands, placements, strict=True)]
    with recorded() as record:
        actual = compiled(lambda *operands: block(*operands).to_local(), fullgraph=True)(*spread)
    expected = block(*operands)
    for out in (actual, expected):
        out.square().sum().backward()
    assert_close([actual], [expected.chunk(2, dim)[group.rank()]])
    assert_close([gathered(leaf.grad) for leaf in spread[:2]], [x.grad, gain.grad])
    return record


@pytest.mark.parametrize("dim", [0, 1], ids=["by batch", "by head"])
def test_sites_on_dtensors_are_fused(ranks, dim):
    for record in ranks.run(2, on_dtensors, dim):
        assert (record.fused, record.reasons) == (Counter(norm=1, rope=1, attention=1, glu=1), [])


@torch.no_grad()
def decoding_on_dtensors(group, dim):
    def step(q, k, v, mask):
        return torch.softmax(q @ k.mT * 0.3 + mask, -1) @ v

    mask = torch.randn(2 - dim, 1, 1, 6).masked_fill(torch.arange(6) > torch.arange(3, 5 - dim).view(-1, 1, 1, 1), -1e9)
    operands = [torch.randn(2 - dim, 2, 1, 8), *torch.randn(2, 2 - dim, 2, 6, 8), mask]
    placements = [Shard(dim)] * 3 + [Replicate() if dim else Shard(0)]
    spread = [distribute_tensor(x, mesh_of(group), [place]) for x, place in zip(operands, placements, strict=True)]
    with recorded() as record:
        actual = compiled(step, fullgraph=True)(*spread)
    assert_close([gathered(actual)], [step(*operands)])
    return record


@pytest.mark.parametrize("dim", [0, 1], ids=["by batch", "by head"])
def test_a_masked_decode_step_on_dtensors_is_fused(ranks, dim):
    for record in ranks.run(2, decoding_on_dtensors, dim):
        assert (record.fused, record.reasons) == (Counter(attention=1), [])


def reasons_on_dtensors(group):
    def reasons(function, *operands, options=ALWAYS):
        with recorded() as record:
            actual = torch.compile(function, backend="opweld", options=options, fullgraph=True)(*operands)
        assert actual.placements == function(*operands).placements
        assert not record.fused
        return record.reasons

    def gate(x):
        return F.silu(x) * x.sin()

    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    x, weight = (distribute_tensor(torch.randn(4, 16), mesh_of(group), [Shard(dim)]) for dim in (1, 0))
    with mock.patch.object(policy, "hardware", lambda device: None):
        untimed = reasons(gate, x, options={})
    return (
        reasons(norm, x),
        reasons(lambda x, weight: F.linear(x, weight), x.redistribute(placements=[Replicate()]), weight),
        untimed,
    )


def test_sites_on_dtensors_that_must_stay(ranks):
    for (placed,), (no_rule,), (untimed,) in ranks.run(2, reasons_on_dtensors):
        assert "place its result on the ranks in another way" in placed
        assert "cannot be fused on DTensors" in no_rule
        assert "has not been timed" in untimed


def after_a_collective(group):
    x = torch.randn(4, 16)
    running = funcol.all_reduce(x, "sum", group)
    assert isinstance(running, funcol.AsyncCollectiveTensor)
    with recorded() as record:
        assert_close([compiled(lambda x: F.rms_norm(x, (16,)), fullgraph=True)(running)], [F.rms_norm(2 * x, (16,))])
    return record.fused


def test_the_result_of_a_running_collective_counts_as_a_plain_tensor(ranks):
    assert ranks.run(2, after_a_collective) == [Counter(norm=1)] * 2


def is_a_step(group, reduces):
    cache, found = torch.zeros(4), []
    torch._dynamo.mark_static_address(cache)

    def step(x):
        cache.add_(funcol.all_reduce(x, "sum", group) if reduces else x)
        return x * 2

    def note(module, inputs):
        found.append(step_of(module.graph) is not None)
        return module.forward

    torch.compile(step, backend=note, fullgraph=True)(torch.ones(4))
    return found


def test_a_step_with_a_collective_is_left_to_torchs_cuda_graphs(ranks):
    assert [ranks.run(1, is_a_step, reduces) for reduces in (False, True)] == [[[True]], [[False]]]
