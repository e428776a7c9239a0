"""Sizes that only a GPU can run: models' own, offsets past 2^31, and grids past 65,535."""

import pytest
import torch

import opweld
from opweld import scaled_dot_product_attention as attention
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime.case import normal
from opweld.fake_impls.nms import MAX_BOXES
from opweld.testing.accuracy import assert_meets_contract

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _enough_memory(whole_gpu):
    if torch.cuda.mem_get_info()[1] < 32 << 30:
        pytest.skip("needs a 32 GiB GPU")


def assert_tail_is_as_if_alone(function, *operands, tail):
    """The last rows of the result and of the gradients equal those of the last rows by themselves."""

    def results(*operands):
        leaves = [operand.detach().requires_grad_() for operand in operands]
        out = function(*leaves)
        return [result[-tail:].clone() for result in (out, *torch.autograd.grad(out, leaves, out.detach()))]

    torch.testing.assert_close(results(*operands), results(*(operand[-tail:] for operand in operands)))


def test_rows_past_2_to_the_31():
    x, table = normal(CUDA, 2**23 + 16, 256), normal(CUDA, 1, 256)
    assert_tail_is_as_if_alone(lambda x: opweld.rms_norm(x, table[0], 1e-6), x, tail=32)
    assert_tail_is_as_if_alone(lambda x: opweld.swiglu(*x.chunk(2, -1)), x, tail=32)
    assert_tail_is_as_if_alone(lambda x: opweld.rope(x[:, None, None], None, table, table)[0], x, tail=32)
    assert_tail_is_as_if_alone(lambda x: opweld.gated_rms_norm(x, x, table[0], 1e-6), x, tail=32)


def test_primitives_past_2_to_the_31():
    x = normal(CUDA, 2**23 + 16, 256)
    for function in (opweld.gelu, opweld.softmax, lambda x: opweld.add(x, x), lambda x: opweld.sum(x, 1)):
        assert_tail_is_as_if_alone(function, x, tail=32)
    assert torch.equal(opweld.transpose(x)[:, -32:], x[-32:].T)
    assert_tail_is_as_if_alone(lambda x: opweld.embedding(torch.arange(-32, 0, device=CUDA) + len(x), x), x, tail=32)
    flat = x.zero_().flatten()
    flat[-3:] = 2
    assert (opweld.sum(flat).item(), opweld.dot(flat, flat).item()) == (6, 12)
    assert opweld.sum(flat[-(2**31 - 1) :]).item() == 6
    assert opweld.softmax(flat.mul_(100))[-3:].tolist() == pytest.approx([1 / 3] * 3, rel=0.01)


@pytest.mark.parametrize(
    ("shape", "dim"), [((300, 131_072), 1), ((3, 262_144), 1), ((140, 50_257), 1), ((5000, 4400), 0)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_softmax_with_deep_pipelines(shape, dim, dtype):
    """Its values are too small for the contract's absolute rounding to mean anything."""
    x, grad = normal(CUDA, *shape, scale=3.0).to(dtype), normal(CUDA, *shape).to(dtype)
    out, rounding = opweld.softmax(x, dim), max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(out.double(), x.double().softmax(dim), rtol=rounding, atol=0)
    exact = out.double() * (grad - (out.double() * grad).sum(dim, keepdim=True))
    assert ((torch.ops.opweld.softmax_backward(grad, out, dim) - exact).abs() <= 8 * rounding * out).all()


@pytest.mark.parametrize("workload", CASES["nms_padded"].workloads)
def test_nms_of_a_detector(workload):
    case = CASES["nms_padded"]
    arguments = case.workloads[workload](CUDA)
    torch.testing.assert_close(case.op(**arguments), case.reference(**arguments))


@pytest.mark.parametrize("width", [20, 768, 4096])
def test_the_embedding_of_a_text(width):
    case = CASES["embedding"]
    assert_meets_contract(case, case.workloads["1GiB-zipf"](CUDA, rows=20_000, width=width))


@pytest.mark.parametrize("shape", [(10_923, 6, 32, 16), (2**15 + 2, 8, 64, 128)], ids=["grid", "offsets"])
def test_attention_on_a_huge_batch(shape):
    k = normal(CUDA, 1, *shape[1:])

    def attend(q):
        return attention(q, k, k, is_causal=True)

    assert_tail_is_as_if_alone(attend, normal(CUDA, *shape), tail=2)


def test_packed_sequences_past_2_to_the_31():
    def attend(x):
        bounds = torch.arange(0, len(x) + 1, 128, device=CUDA)
        return torch.ops.opweld.varlen_attention(*[x.transpose(0, 1)] * 3, bounds, causal=True)[0].transpose(0, 1)

    assert_tail_is_as_if_alone(attend, normal(CUDA, 2**22 + 256, 4, 128, scale=0.1), tail=256)


def test_grouped_rows_past_2_to_the_31():
    x, weight = normal(CUDA, 2**23 + 256, 256).sign_(), normal(CUDA, 2, 256, 256).sign_()
    out = opweld.group_gemm(x, weight, torch.tensor([2**23, 256], device=CUDA))
    assert torch.equal(out[-256:], x[-256:] @ weight[1].T), "sums of signs are exact"


def test_nms_of_as_many_boxes_as_it_takes():
    """Each box comes twice, and touches no other."""
    numbers = torch.arange(MAX_BOXES, device=CUDA)
    corners = 2.0 * torch.stack((numbers // 2 // 512, numbers // 2 % 512), 1)
    assert torch.equal(opweld.nms(torch.cat((corners, corners + 1), 1), -numbers.float(), 0.5), numbers[::2])


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_last_expert_of_a_huge_weight(tokens):
    w13, w2 = normal(CUDA, 257, 2048, 4096, scale=1 / 64), normal(CUDA, 257, 4096, 1024, scale=1 / 32)
    x, weights = normal(CUDA, tokens, 4096), torch.ones(tokens, 1, device=CUDA)
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=CUDA)
    alone = opweld.fused_moe(x, w13[-1:], w2[-1:], weights, ids)
    torch.testing.assert_close(opweld.fused_moe(x, w13, w2, weights, ids + 256), alone, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("mask", [None, torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_attention_with_deep_pipelines(head_size, mask):
    q, k, v = (normal(CUDA, 2, 1500, heads, head_size).transpose(1, 2) for heads in (8, 2, 2))
    arguments = {"q": q, "k": k, "v": v, "causal": mask is None}
    if mask is not None:
        visible = torch.ones(2, 1, 1500, 1504, dtype=torch.bool, device=CUDA).tril().triu(-700)[..., :1500]
        visible[1, ..., :300] = False
        bias = torch.zeros_like(visible, dtype=mask)
        arguments["mask"] = visible if mask == torch.bool else bias.masked_fill(~visible, torch.finfo(mask).min)
    assert_meets_contract(CASES["flash_attention"], arguments)


@pytest.mark.parametrize("gpt_oss", [False, True], ids=["halves", "interleaved and transposed"])
@pytest.mark.parametrize("tokens", [1, 24, 64, 300, 4000])
def test_experts_with_deep_pipelines(tokens, gpt_oss):
    experts, hidden, width = 16, 1088, 704
    weights, ids = torch.rand(tokens, experts, device=CUDA).topk(4)
    arguments = {"x": normal(CUDA, tokens, hidden), "topk_weights": weights, "topk_ids": ids}
    for name, outputs, inputs in (("13", 2 * width, hidden), ("2", hidden, width)):
        weight = normal(CUDA, experts, outputs, inputs, scale=inputs**-0.5)
        arguments[f"w{name}"] = weight.mT.contiguous().mT if gpt_oss else weight
        arguments[f"b{name}"] = normal(CUDA, experts, outputs) if gpt_oss else None
    if gpt_oss:
        arguments |= {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0, "interleaved": True}
    assert_meets_contract(CASES["fused_moe"], arguments, differentiate=tokens > 1)


@pytest.mark.parametrize("width", [128, 2880, 8192, 262_144])
@pytest.mark.parametrize("name", ["add_rms_norm", "add_layer_norm"])
def test_norms_with_many_rows_for_each_program(name, width):
    rows = 2**23 // width + 3
    arguments = {"x": normal(CUDA, rows, width), "residual": normal(CUDA, rows, width), "weight": normal(CUDA, width)}
    if name == "add_layer_norm":
        arguments |= {"normalized_shape": (width,), "bias": normal(CUDA, width)}
    assert_meets_contract(CASES[name], arguments | {"eps": 1e-5})


def test_gated_norm_of_a_model():
    x, gate = normal(CUDA, 1, 2051, 32, 128), normal(CUDA, 1, 2051, 96, 128)[:, :, 64:]
    assert_meets_contract(CASES["gated_rms_norm"], {"x": x, "gate": gate, "weight": normal(CUDA, 128), "eps": 1e-6})


@pytest.mark.parametrize("start", ["zeros", "history", "cu_seqlens"])
def test_convolution_of_a_model(start):
    arguments = {"x": normal(CUDA, 1, 4099, 8192).mT, "weight": normal(CUDA, 8192, 4), "bias": normal(CUDA, 8192)}
    starts = {"history": normal(CUDA, 1, 8192, 4), "cu_seqlens": torch.arange(65, device=CUDA).square()}
    assert_meets_contract(CASES["causal_conv1d"], arguments | ({start: starts[start]} if start in starts else {}))


@pytest.mark.parametrize("columns", [3, 4, 40])
@pytest.mark.parametrize("batch", [1, 64])
def test_convolution_update_of_a_model(batch, columns):
    """Only with several warps in a program can one overwrite history that another has yet to read."""
    x, history = normal(CUDA, batch, 3, 8192).mT, normal(CUDA, batch, 8192, columns)
    steps = torch.arange(1, batch + 1, device=CUDA) % 4
    arguments = {"x": x, "history": history, "weight": normal(CUDA, 8192, 4), "steps": steps}
    assert_meets_contract(CASES["causal_conv1d_update"], arguments)


def test_convolution_and_gates_past_2_to_the_31():
    x, weight = normal(CUDA, 2**11 + 2, 256, 4096), normal(CUDA, 4096, 4)
    assert_tail_is_as_if_alone(lambda x: opweld.causal_conv1d(x.mT, weight), x, tail=2)
    parameters = (*normal(CUDA, 2, 32, 4096, scale=1 / 64), *normal(CUDA, 2, 32))
    gates = [gate[-2:] for gate in opweld.gdn_gating_proj(x, *parameters)]
    torch.testing.assert_close(gates, opweld.gdn_gating_proj(x[-2:], *parameters), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("heads", "inputs"), [(32, 4096), (48, 5120)])
def test_gates_of_a_model_at_any_number_of_tokens(heads, inputs):
    a_weight, b_weight = normal(CUDA, 2, heads, inputs, scale=inputs**-0.5)
    layer = {"a_weight": a_weight, "b_weight": b_weight, "A_log": normal(CUDA, heads), "dt_bias": normal(CUDA, heads)}
    layer |= {"norm_weight": normal(CUDA, inputs), "eps": 1e-6}
    for tokens in (1, 5, 100, 4099, 20000):
        assert_meets_contract(CASES["gdn_norm_gating_proj"], {"x": normal(CUDA, tokens, inputs), **layer}, False)


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        (name, workload)
        for name in ("compressor", "hyper_connection", "hyper_head", "hyper_mix", "kv_compress_epilog")
        for workload in CASES[name].workloads
    ],
)
def test_the_layers_of_deepseek_v4(name, workload):
    assert_meets_contract(CASES[name], CASES[name].workloads[workload](CUDA))


@pytest.mark.parametrize(("heads", "size", "rotary"), [(128, 512, 64), (64, 512, 64), (8, 256, 256)])
@pytest.mark.parametrize(("batch", "queries"), [(1, 150), (3, 1)])
def test_sparse_mla_and_its_gradients(batch, queries, heads, size, rotary):
    shapes = {"q_nope": (queries, heads, size), "q_rope": (queries, heads, rotary)}
    shapes |= {"kv_cache": (5000, 1, size), "pe_cache": (5000, 1, rotary)}
    arguments = {name: normal(CUDA, batch, *shape) for name, shape in shapes.items()}
    indices = torch.randint(5000, (batch, queries, 1, 2048), device=CUDA).sort().values
    indices = indices.where(indices < 5000 // torch.arange(1, queries + 1, device=CUDA)[:, None, None], -1)
    assert_meets_contract(CASES["sparse_mla"], arguments | {"indices": indices, "softmax_scale": 0.07})


@pytest.mark.parametrize(("heads", "size"), [(64, 128), (32, 128), (16, 256)])
def test_the_indexer_of_a_packed_prompt(heads, size):
    """Small integers make every score exact."""
    shapes = {"query": (1, 301, heads, size), "key": (1, 9000, size), "weights": (1, 301, heads)}
    arguments = {name: torch.randint(-3, 4, shape, device=CUDA).bfloat16() for name, shape in shapes.items()}
    ends = torch.arange(301, device=CUDA)[None] * 30
    arguments |= {"k": 2048, "starts": ends // 6007 * 6007, "ends": ends, "mask": normal(CUDA, 1, 1, 9000) > -1}
    case = CASES["indexer_topk"]
    assert all(map(torch.equal, case.op(**arguments), case.reference(**arguments)))


@pytest.mark.parametrize("wide_weight", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("count", "channels"), [(4, 4096), (8, 1100), (1, 20)])
def test_hyper_connections_on_warpgroups(count, channels, dtype, wide_weight):
    logits, width = (2 + count) * count, count * channels
    parameters = {"weight": normal(CUDA, logits, width, scale=width**-0.5), "base": normal(CUDA, logits)}
    parameters = {name: value.to(torch.float32 if wide_weight else dtype) for name, value in parameters.items()}
    arguments = {"streams": normal(CUDA, 1031, count, channels).to(dtype), "scale": normal(CUDA, 3), **parameters}
    assert_meets_contract(CASES["hyper_connection"], arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8], ids=str)
@pytest.mark.parametrize(("batch", "queries"), [(1, 261), (5, 1)])
def test_the_indexer_of_deepseek_v4(batch, queries, dtype):
    """Small integers make every score exact, and many of them equal."""

    def integers(*shape):
        return torch.randint(-3, 4, shape, device=CUDA).float()

    query, key = integers(batch, queries, 64, 128).to(dtype), integers(batch * 512, 64, 1, 128).to(dtype)
    arguments = {
        "query": query,
        "key": key,
        "weights": integers(batch, queries, 64),
        "actual_seq_lengths_key": 131_072 // torch.arange(1, batch + 1, device=CUDA) ** 3,
        "block_table": torch.randperm(batch * 512, device=CUDA).view(batch, 512),
        "sparse_count": 512,
        "cmp_ratio": 4,
    }
    case = CASES["lightning_indexer" if dtype == torch.bfloat16 else "quant_lightning_indexer"]
    if dtype != torch.bfloat16:
        arguments["query_dequant_scale"] = 2 ** integers(*query.shape[:-1]).sign()
        arguments["key_dequant_scale"] = 2 ** integers(*key.shape[:-1]).sign()
    assert torch.equal(case.op(**arguments), case.reference(**arguments))


def test_runs_on_the_tensors_device_and_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = normal(CUDA, 64, 256)
    for _ in range(3):
        assert torch.equal(opweld.rms_norm(x.to(1), None, 1e-6).to(0), opweld.rms_norm(x, None, 1e-6))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8-block128"])
@pytest.mark.parametrize(("outputs", "inputs"), [(14336, 4096), (4096, 11008)])
def test_quantized_layers_of_a_model_at_any_number_of_rows(outputs, inputs, format):
    """Two programs share a multiprocessor only at these sizes, and only then does a missing wait show."""
    weight = opweld.QuantizedWeight.quantize(normal(CUDA, outputs, inputs, scale=inputs**-0.5), format)
    layer = {"weight": weight.data, "layout": weight.layout, "outputs": outputs}
    for rows in (1, 16, 24, 64, 1000):
        assert_meets_contract(CASES["quantized_linear"], {"x": normal(CUDA, rows, inputs), **layer}, False)


def test_quantized_weights_past_2_to_the_31():
    one = opweld.QuantizedWeight.quantize(normal(CUDA, 1, 4096, 2048, scale=0.02), "fp8")
    many = opweld.QuantizedWeight(one.data.repeat(257, 1, 1), one.layout, one.outputs, one.inputs)
    many.data[:-1] = 0
    x, sizes = normal(CUDA, 3, 2048), torch.tensor([0] * 256 + [3], device=CUDA)
    assert torch.equal(opweld.group_gemm(x, many, sizes), opweld.group_gemm(x, one, sizes[-1:]))
    assert torch.equal(many.dequantize(torch.bfloat16)[-1:], one.dequantize(torch.bfloat16))


def test_quantized_rows_past_2_to_the_31():
    weight = opweld.QuantizedWeight.quantize(normal(CUDA, 256, 256, scale=1 / 16), "int4")
    assert_tail_is_as_if_alone(lambda x: opweld.linear(x, weight), normal(CUDA, 2**23 + 256, 256), tail=256)
