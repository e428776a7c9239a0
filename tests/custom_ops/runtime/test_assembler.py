"""Keys of 24 and values of 16 take turns at one address, with two layouts, in block-sparse attention's last step."""

import re
from unittest import mock

import pytest
import torch

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime.assembler import with_separate_descriptors
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops.compiling import compile_offline

CASE = CASES["blitz_sparse_attention"]
PTX = """
cvt.u64.u32 %rd1, %r1;
or.b64 %rd2, %rd1, -9223371899415822336;
add.s64 %rd3, %rd1, {};
add.s64 %rd4, %rd1, 8;
wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {{%r2}}, %rd2, %rd3, 0, 1, 1, 0, 0;
"""


def narrow(device, head_size=24, value_size=16):
    shapes = {"query": (130, head_size), "key": (140, head_size), "value": (140, value_size)}
    operands = {name: torch.randn(1, 1, *shape, device=device).bfloat16() for name, shape in shapes.items()}
    return operands | {"sabi": None, "scale_value": 0.2, "actual_seq_lengths": torch.tensor([86], device=device)}


def test_descriptors_of_one_layout_are_left_alone():
    ptx = PTX.format(-9223371899415822334)
    assert with_separate_descriptors(ptx) == ptx


def test_each_descriptor_keeps_its_two_words():
    repaired = with_separate_descriptors(PTX.format(0xC0000010_00000020 - 2**64))
    words = re.findall(r"add.u32 low, low, (\d+); mov.b64 (%rd\d), \{low, (\d+)\}", repaired)
    assert words == [("0", "%rd2", str(0x80000020)), ("32", "%rd3", str(0xC0000010))]
    assert "add.s64 %rd4, %rd1, 8;" in repaired


def test_the_repair_is_what_is_assembled(monkeypatch):
    launches = []
    with mock.patch.dict("os.environ", TRITON_INTERPRET="1"), intercepted_launches(launches.append):
        CASE.op(**narrow("cpu"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    compiled = compile_offline(launches[0].kernel, 90, launches[0].arguments)
    assert with_separate_descriptors(compiled.asm["ptx"]) == compiled.asm["ptx"]
    # The fault shows as a 64-bit sum that takes its low word and its high word from one register.
    assert not re.search(r"UIADD3 UR\d+, UP\d, (UR\d+),(?:.*\n){1,12}?.*UIADD3.X UR\d+, \1,", compiled.asm["sass"])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(24, 16), (16, 64), (64, 32)], ids=str)
def test_narrow_heads_meet_the_contract(sizes):
    assert_meets_contract(CASE, narrow("cuda", *sizes))
