"""Where torch allows TF32, products round their float32 operands, which the tensor cores would cut off."""

import pytest
import torch

import opweld
from opweld.custom_ops.cases import CASES
from opweld.verification.accuracy import assert_meets_contract
from tests.custom_ops.drawing import for_samples

# TF32 has ten bits after the point. Rounded, this is 1 + 2^-10; cut off, it would be 1.
NEARLY = 1 + 0.75 * 2**-10

PRODUCTS = {
    "experts": lambda x, eye: opweld.group_gemm(x, eye[None], torch.tensor([len(x)], device=x.device)),
    "attention": lambda x, eye: opweld.scaled_dot_product_attention(*(y[None, None] for y in (eye, eye[:1], x[:1]))),
    "linear": lambda x, eye: opweld.fused_linear(x, eye),
}


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_are_rounded(name, device):
    result = PRODUCTS[name](torch.full((16, 32), NEARLY, device=device), torch.eye(32, device=device))
    assert result.unique().tolist() == [1 + 2**-10]


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("name", ["flash_attention", "group_gemm", "fused_moe", "chunk_gated_delta_rule"])
def test_the_accuracy_contract_holds(name):
    for_samples(
        CASES[name], torch.float32, "cuda", 6, lambda arguments, draw: assert_meets_contract(CASES[name], arguments)
    )
