"""The ops on DTensors: results and gradients equal one process's, and a split that fits costs no collective."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

import opweld
from opweld.custom_ops.runtime.registration import OPS
from opweld.distributed.axes import RULES
from tests.distributed.layer import whole_layer
from tests.distributed.ranks import gathered, mesh_of, run_kernels

pytestmark = pytest.mark.no_device

S0, S1, S2, WHOLE, HALVES = Shard(0), Shard(1), Shard(2), Replicate(), _StridedShard(1, split_factor=2)
ops = torch.ops.opweld


def floats(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def norm(*more):
    return floats(x=(3, 5, 8), weight=(8,), **dict.fromkeys(more, (3, 5, 8))) | {"eps": 1e-5}


def layer_norm(*more):
    return norm(*more) | floats(weight=(5, 8), bias=(5, 8)) | {"normalized_shape": (5, 8)}


def rope(tables=(3, 5, 8)):
    cos, sin = torch.randn(2, *tables)
    return floats(q=(3, 4, 5, 8), k=(3, 2, 5, 8)) | {"cos": Frozen(cos), "sin": Frozen(sin)}


def attention(key_heads=2, **more):
    keys = (3, key_heads, 6, 8)
    return floats(query=(3, 4, 5, 8), key=keys, value=keys, sinks=(4,), **more) | {"enable_gqa": True}


def decoding():
    frozen = floats(q=(3, 4, 1, 8), k_cache=(3, 2, 6, 8), v_cache=(3, 2, 6, 8))
    return {name: Frozen(value) for name, value in frozen.items()} | {"lengths": torch.tensor([6, 1, 4])}


def masked_decoding(*leading):
    mask = (torch.rand(*leading, 1, 6) > 0.4) | (torch.arange(6) == 3)
    return decoding() | {"mask": mask, "starts": torch.tensor([2, 0, 1]), "causal": False}


def attend_with_summary(attn_mask, **operands):
    summary = opweld.summarize_mask(attn_mask, 5, 6)
    return opweld.scaled_dot_product_attention(**operands, attn_mask=attn_mask, mask_summary=summary)


def experts(**options):
    return whole_layer(5, 4) | options


def step():
    layer = whole_layer(3, 4) | floats(residual=(3, 16), norm_weight=(16,))
    return {name: Frozen(value) for name, value in layer.items()} | {"eps": 1e-5}


class Frozen:
    """An operand that gets no gradient."""

    def __init__(self, tensor):
        self.tensor = tensor


def split(placement, names):
    return dict.fromkeys(names.split(), placement)


sdpa, cached = opweld.scaled_dot_product_attention, opweld.cache_attention
HEADS, BATCH = split(S1, "query key value") | {"sinks": S0}, split(S0, "query key value")
CACHE_BATCH, CACHE_HEADS = (split(placement, "q k_cache v_cache") for placement in (S0, S1))
BY_EXPERT, BY_TOKEN = split(S0, "w13 w2 b13 b2"), split(S0, "x topk_weights topk_ids")
BY_WIDTH = split(HALVES, "w13 b13") | {"w2": S2}

# The function, its arguments, those that are not replicated, and the placement of its first result.
FITTING = {
    "rms_norm": (opweld.rms_norm, norm, {"x": S1}, S1),
    "add_rms_norm": (opweld.add_rms_norm, lambda: norm("residual"), {"residual": S0}, S0),
    "layer_norm": (ops.layer_norm, layer_norm, {"x": S0}, S0),
    "add_layer_norm": (opweld.add_layer_norm, lambda: layer_norm("residual"), split(S0, "x residual"), S0),
    "gated_rms_norm": (opweld.gated_rms_norm, lambda: norm("gate"), split(S1, "x gate"), S1),
    "swiglu": (opweld.swiglu, lambda: floats(gate=(3, 7), up=(3, 7)), split(S1, "gate up"), S1),
    "rope by batch": (opweld.rope, rope, split(S0, "q k"), S0),
    "rope by batch with one table": (opweld.rope, lambda: rope((1, 5, 4)), split(S0, "q k"), S0),
    "rope by head": (opweld.rope, rope, split(S1, "q k"), S1),
    "rope by token": (opweld.rope, lambda: rope((5, 8)), split(S2, "q k"), S2),
    "attention by batch": (sdpa, lambda: attention(attn_mask=(1, 4, 5, 6)), BATCH, S0),
    "attention by head": (sdpa, lambda: attention(attn_mask=(3, 1, 5, 6)), HEADS, S1),
    "attention by head with a bias": (sdpa, lambda: attention(attn_mask=(4, 5, 6)), HEADS, S1),
    "attention with one key head": (sdpa, lambda: attention(1), {"query": S1}, S1),
    "attention with a summary": (
        attend_with_summary,
        lambda: attention() | {"attn_mask": torch.rand(3, 1, 5, 6) > 0.3},
        BATCH | {"attn_mask": S0},
        S0,
    ),
    "decoding by batch": (cached, decoding, CACHE_BATCH, S0),
    "decoding by head": (cached, decoding, CACHE_HEADS, S1),
    "masked decoding by batch": (cached, lambda: masked_decoding(3, 1), CACHE_BATCH | {"mask": S0}, S0),
    "masked decoding by batch with one mask": (cached, lambda: masked_decoding(1, 1), CACHE_BATCH, S0),
    "masked decoding by head": (cached, lambda: masked_decoding(3, 4), CACHE_HEADS, S1),
    "router": (opweld.moe_route, lambda: floats(logits=(5, 8)) | {"top_k": 2}, {"logits": S0}, S0),
    "experts by token": (opweld.fused_moe, experts, BY_TOKEN, S0),
    "experts by expert": (opweld.fused_moe, experts, BY_EXPERT, Partial()),
    "experts by width": (opweld.fused_moe, experts, BY_WIDTH, Partial()),
    "interleaved experts by width": (
        opweld.fused_moe,
        lambda: experts(interleaved=True),
        split(S1, "w13 b13") | {"w2": S2},
        Partial(),
    ),
    "step by expert": (opweld.fused_moe_step, step, BY_EXPERT, Partial()),
    "step by width": (opweld.fused_moe_step, step, BY_WIDTH, Partial()),
}
MOVING = {
    "a norm split along its width": (opweld.rms_norm, norm, {"x": S2, "weight": S0}, WHOLE),
    "a norm of partial sums": (opweld.rms_norm, norm, {"x": Partial()}, WHOLE),
    "a layer norm split within its shape": (ops.layer_norm, layer_norm, {"x": S1}, WHOLE),
    "attention split along its keys": (sdpa, attention, split(S2, "key value"), WHOLE),
    "key heads that do not divide": (sdpa, lambda: floats(**dict.fromkeys(BATCH, (2, 3, 5, 8))), {"query": S1}, WHOLE),
    "tokens go to their experts": (opweld.fused_moe, experts, BY_EXPERT | BY_TOKEN, Partial()),
    "experts that do not divide": (opweld.fused_moe, lambda: whole_layer(5, 3), BY_EXPERT, WHOLE),
    "gate on one rank and up on the other": (opweld.fused_moe, experts, {"w13": S1, "w2": S2}, WHOLE),
}
CASES = FITTING | MOVING


def distributed(tensor, mesh, placements):
    if Partial() in placements:
        return DTensor.from_local(tensor / mesh.size(), mesh, placements)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def run(function, arguments, convert):
    """The results, then the gradients. Each cotangent is whole on every rank."""
    given, leaves = dict(arguments), []
    for name, value in arguments.items():
        if isinstance(value, Frozen | torch.Tensor):
            given[name] = convert(name, getattr(value, "tensor", value).clone())
        if torch.is_tensor(value) and value.is_floating_point():
            leaves.append(given[name].requires_grad_())
    results = function(**given)
    results = results if isinstance(results, tuple) else (results,)
    varying = [result for result in results if result.requires_grad]
    cotangents = [convert(None, torch.arange(result.numel()).view(result.shape).sin()) for result in varying]
    return [*results, *(torch.autograd.grad(varying, leaves, cotangents) if varying else ())]


class Seen(TorchDispatchMode):
    """The ops that run on each rank's own tensors."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.names.add(func.name())
        return func(*args, **kwargs or {})


def compare(mesh, function, make, *placed, wrap=lambda function: function):
    """`placed` has the placements for each dimension of the mesh. Returns the first result's, and the ops that ran."""
    arguments = make()
    expected = run(function, arguments, lambda name, tensor: tensor)

    def convert(name, tensor):
        return distributed(tensor, mesh, [placements.get(name, WHOLE) for placements in placed])

    actual = run(wrap(function), arguments, convert)
    torch.testing.assert_close(list(map(gathered, actual)), expected, rtol=1e-4, atol=1e-5)
    return actual[0].placements


def watching(seen):
    def wrap(function):
        def watched(**arguments):
            with seen:
                return function(**arguments)

        return watched

    return wrap


def on_one_axis(group, name):
    function, make, placements, expected = CASES[name]
    seen = Seen()
    assert compare(mesh_of(group), function, make, placements, wrap=watching(seen)) == (expected,)
    assert any("c10d" in op for op in seen.names) == (name in MOVING)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_equal_one_process(ranks, name):
    ranks.run(2, on_one_axis, name)


def on_four_ranks(group):
    """Three sequences leave the last rank with none, and two key heads cannot be split four ways."""
    line, square = mesh_of(group), init_device_mesh("cpu", (2, 2))
    assert compare(line, sdpa, lambda: attention(attn_mask=(3, 1, 5, 6)), BATCH) == (S0,)
    assert compare(line, opweld.rope, rope, split(S1, "q k")) == (S1,)
    assert compare(line, sdpa, attention, HEADS) == (WHOLE,)
    assert compare(square, sdpa, attention, BATCH, HEADS) == (S0, S1)
    assert compare(square, sdpa, attention, HEADS, HEADS) == (S1, WHOLE)
    for outer, inner in [*itertools.permutations((BY_TOKEN, BY_EXPERT, BY_WIDTH), 2), (BY_EXPERT, BY_EXPERT)]:
        assert WHOLE not in compare(square, opweld.fused_moe, experts, outer, inner)


def on_half_the_ranks(group):
    mesh, layer = DeviceMesh("cpu", [0, 1]), experts()
    spread = {name: distributed(tensor, mesh, [BY_EXPERT.get(name, WHOLE)]) for name, tensor in layer.items()}
    out = opweld.fused_moe(**spread)
    return out.shape, out.to_local().shape


def test_a_rank_outside_the_mesh_computes_nothing(ranks):
    assert ranks.run(4, on_half_the_ranks) == [((5, 16), (5, 16))] * 2 + [((5, 16), (0,))] * 2


def test_empty_shards_and_meshes_of_two_dimensions(ranks):
    ranks.run(4, on_four_ranks)


def in_other_modes(group):
    mesh = mesh_of(group)
    for name in ("attention by head", "experts by expert", "experts by width"):
        compare(
            mesh, *CASES[name][:3], wrap=lambda function: torch.compile(function, backend="aot_eager", fullgraph=True)
        )
    with torch.inference_mode():
        frozen = {name: Frozen(value) for name, value in experts().items()}
        compare(mesh, opweld.fused_moe, lambda: frozen, BY_EXPERT)
    run_kernels()
    compare(mesh, *CASES["experts by expert"][:3])


def test_the_rules_hold_when_compiled_in_inference_mode_and_on_the_kernels(ranks):
    ranks.run(2, in_other_modes)


def with_dropout(group):
    def seeded(**arguments):
        torch.manual_seed(1)
        return sdpa(**arguments, dropout_p=0.5)

    compare(mesh_of(group), seeded, attention, HEADS)


def test_dropout_drops_what_one_process_would(ranks):
    ranks.run(2, with_dropout)


def misuse(group):
    mesh = mesh_of(group)
    x, weight = distributed(torch.randn(4, 8), mesh, [S0]), distributed(torch.randn(8), mesh, [WHOLE])
    assert [opweld.rms_norm(x, weight, 1e-5, out_dtype=to).dtype for to in (torch.half, torch.bfloat16)] == [
        torch.half,
        torch.bfloat16,
    ]
    with pytest.raises(TypeError, match="rms_norm: weight is a plain tensor, but must be a DTensor"):
        opweld.rms_norm(x, torch.randn(8), 1e-5)
    with pytest.raises(ValueError, match=r"residual is of shape \[8\], but must be of shape \[4, 8\]"):
        opweld.add_rms_norm(x, weight, None, 1e-5)
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        opweld.fused_linear(x, x)


def test_errors_speak_of_the_whole_tensors(ranks):
    ranks.run(2, misuse)


def test_every_rule_is_for_an_op():
    assert RULES.keys() <= {op.name for op in OPS}
