"""The bits of the quantised cache formats, as they are written and as they are read."""

import re

import numpy
import pytest
import torch

from opweld import KVCache
from opweld.custom_ops.attention.kv_cache.codec_reference import decode, encode, hadamard
from opweld.custom_ops.attention.kv_cache.unpack import assembly
from opweld.custom_ops.runtime.case import KERNEL_DTYPES
from opweld.fake_impls.kv_cache import FORMATS

QUANTIZED = ("int8-group64", "fp8", "rk8v4")
every_format = pytest.mark.parametrize("format", QUANTIZED)


def values_of(codes, kind):
    """What each byte stands for, by other means than the codec's. For int4 that is its low nibble."""
    if kind == "fp8":
        return codes.view(torch.float8_e4m3fn).double()
    modulus = 256 if kind == "int8" else 16
    return ((codes.long() + modulus // 2) % modulus - modulus // 2).double()


def holding(k, v, format):
    """A cache of one sequence and one head with just these rows, written by the kernel."""
    cache = KVCache.allocate(1, 1, len(k), k.shape[1], format, device=k.device)
    cache.append(k[None, None], v[None, None], torch.tensor(0, device=k.device))
    return cache


def run_ptx(text, words):
    """The few instructions that unpacking uses, as the PTX manual defines them, on an array of 32-bit registers."""

    def prmt(a, b, selector):
        result = 0
        for place in range(4):
            choice = selector >> 4 * place & 15
            byte = (b if choice & 4 else a) >> 8 * (choice & 3) & 255
            result |= ((byte >> 7) * 255 if choice & 8 else byte) << 8 * place
        return result

    def lop3(a, b, c, table):
        rows = (row for row in range(8) if table >> row & 1)
        return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)

    def fma(dtype):
        def run(*operands):
            packed = (numpy.broadcast_to(operand, words.shape).astype(numpy.uint32) for operand in operands)
            a, b, c = (torch.from_numpy(each).view(dtype).double() for each in packed)
            return (a * b + c).to(dtype).view(torch.uint32).numpy().astype(numpy.int64)

        return run

    instructions = {
        "mov.b32": lambda a: a,
        "and.b32": lambda a, b: a & b,
        "shl.b32": lambda a, b: a << b,
        "shr.b32": lambda a, b: a >> b,
        "prmt.b32": prmt,
        "lop3.b32": lop3,
        "fma.rn.f16x2": fma(torch.float16),
        "fma.rn.bf16x2": fma(torch.bfloat16),
    }
    registers = {"$1": words}
    for statement in text.strip("{ ;}").split("; ")[1:]:
        name, target, *sources = re.split(",? ", statement)
        operands = (int(source, 0) if source[0].isdigit() else registers[source] for source in sources)
        registers[target] = instructions[name](*operands) & 0xFFFFFFFF
    return torch.from_numpy(registers["$0"].astype(numpy.uint32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("kind", "bits"), [("int8", 8), ("fp8", 8), ("int4", 4)])
def test_the_assembly_unpacks_every_word_exactly(kind, bits, dtype):
    """The interpreter runs a stand-in for it. Every word comes in each half of a register, beside a random one."""
    words = torch.stack((torch.arange(1 << 16), torch.randperm(1 << 16)), 1)
    registers = (words[:, 0] | words[:, 1] << 16).numpy()
    for index in range(16 // bits):
        unpacked = run_ptx(assembly(kind, dtype == torch.bfloat16, index), registers).view(dtype).view(words.shape)
        expected = values_of((words >> bits * index).to(torch.uint8), kind)
        expected *= 2.0**-120 if (kind, dtype) == ("fp8", torch.bfloat16) else 1  # Attention makes up for it.
        # fp8's two NaNs are never written. They must be finite, since a scale of 0 is all that hides an empty slot.
        assert unpacked.isfinite().all()
        assert torch.equal(unpacked.double()[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize(
    ("format", "scale", "stored"), [("rk8v4", 0.142822, [0xE7, 0]), ("int8-group64", 0.0078735, [127, -38])]
)
def test_worked_example(format, scale, stored, device):
    row = torch.zeros(1, 64, device=device)
    row[0, :2] = torch.tensor([1, -0.3])
    cache = holding(row, row, format)
    assert cache.v_scales.flatten()[0].item() == pytest.approx(scale, rel=1e-5)
    assert cache.v.flatten()[:2].tolist() == stored
    assert not cache.v.flatten()[2:].any()


@pytest.mark.parametrize(("format", "size"), [("16-bit", 1024), ("int8-group64", 528), ("fp8", 516), ("rk8v4", 408)])
def test_bytes_of_a_token(format, size):
    assert KVCache.allocate(2, 3, 16, 256, format).bytes_per_token == 3 * size


def test_the_rotation_is_sylvesters_matrix():
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    assert torch.equal(hadamard(torch.eye(64)), signs / 8)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@every_format
def test_attention_reads_every_code(format, dtype, device):
    """With one key, the output is its value, and the log-sum-exp is its score."""
    (key_codec, value_codec), codes = FORMATS[format], torch.arange(256).to(torch.uint8).view(4, 1, 1, 64)
    if format == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0)
    keys, values = values_of(codes, key_codec.kind), values_of(codes, value_codec.kind)
    if format == "rk8v4":
        values = torch.stack((values, values_of(codes >> 4, "int4")), -1).flatten(-2)
    cache = KVCache.allocate(4, 1, 1, 64, format, value_size=values.shape[-1], device=device)
    cache.k.view(torch.uint8).copy_(codes)
    cache.v.view(torch.uint8).copy_(codes)
    cache.k_scales.fill_(0.25)
    cache.v_scales.copy_(2.0 ** -torch.arange(cache.v_scales.shape[-1]))
    values = values * cache.v_scales.cpu().repeat_interleave(values.shape[-1] // cache.v_scales.shape[-1], -1)

    # Rotated, query i picks channel i. Eight queries take the tiles of a decode step.
    picks = hadamard(torch.eye(64)).to(device, dtype).expand(4, 1, 64, 64)
    for chosen in (slice(64), slice(3, None, 8)):
        out, lse = cache.attend(picks[:, :, chosen], scale=4.0, causal=False, return_lse=True)
        assert torch.equal(out.double().cpu(), values.expand(out.shape))
        assert torch.equal(lse.double().cpu(), keys[:, :, 0, chosen])


def test_bfloat16_scores_have_every_bit_of_a_keys_scale(device):
    """The query lies along the key, so an error in the scale would not average out as those of the channels do."""
    cache, scale = KVCache.allocate(1, 1, 1, 64, "int8-group64", device=device), 1 + 3 / 1024
    cache.k.copy_(torch.arange(64, 128))
    cache.k_scales.fill_(scale)
    q = hadamard(torch.ones(1, 1, 1, 64)).to(device, torch.bfloat16)
    _, lse = cache.attend(q, scale=1.0, return_lse=True)
    assert lse.item() == (torch.arange(64, 128) * scale).bfloat16().float().sum()


@every_format
def test_extreme_rows_are_written_as_the_reference_writes_them(format, device):
    rows = torch.randn(16, 128) * torch.logspace(-12, 9, 16)[:, None]
    rows[0], rows[1, 5], rows[2, 5], rows[3, 5] = 0, torch.nan, torch.inf, -torch.inf
    # With a scale of 1, these lie halfway between codes.
    halves = torch.arange(-64, 64) + 0.5
    rows[4], rows[4, ::32] = {"rk8v4": (halves % 7, 7), "fp8": (halves, 448), "int8-group64": (halves, 127)}[format]
    cache, (key_codec, value_codec) = holding(rows.to(device), rows.to(device), format), FORMATS[format]
    expected = (*encode(rows, key_codec, rotate=True), *encode(rows, value_codec, rotate=False))
    for stored, wanted in zip((cache.k, cache.k_scales, cache.v, cache.v_scales), expected, strict=True):
        torch.testing.assert_close(stored[0, 0].cpu(), wanted, rtol=0, atol=0, equal_nan=True)

    decoded = decode(cache.v, cache.v_scales, value_codec)[0, 0]
    assert not decoded[0].any()
    assert decoded[1:4, 5].isnan().all()
    assert decoded[4:].isfinite().all()


@every_format
@pytest.mark.parametrize("side", ["k", "v"])
def test_a_nan_or_an_infinity_shows_in_the_output_and_zeros_do_not(side, format, randn, device):
    rows = {name: randn(3, 1, 5, 64, grad=False) for name in "kv"}
    rows[side][0, 0, 2, 7], rows[side][1, 0, 2, 7], rows[side][2] = torch.nan, torch.inf, 0
    cache = KVCache.allocate(3, 1, 5, 64, format, device=device)
    cache.append(rows["k"], rows["v"], torch.tensor(0, device=device))
    out = cache.attend(randn(3, 1, 1, 64, dtype=torch.bfloat16, grad=False))
    assert out[:2, 0, 0, 7].isnan().all()
    assert out[2].isfinite().all()
