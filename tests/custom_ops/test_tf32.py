"""Where torch allows TF32, products round their float32 operands, which the tensor cores would cut off."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opweld
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops.drawing import every_op, for_samples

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


@pytest.mark.usefixtures("tf32")
def test_a_product_with_a_vector_is_not_rounded(device):
    matrices, vector = torch.full((2, 40, 32), NEARLY, device=device), torch.eye(32, device=device)[0]
    assert opweld.matmul(matrices.mT.contiguous().mT, vector).unique().tolist() == [NEARLY]
    assert opweld.matmul(matrices[..., :1], torch.ones(1, 40, device=device)).unique().tolist() == [NEARLY]


def rounded(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if x.dtype == torch.float32 else x


class AlwaysTF32(TorchDispatchMode):
    """cuBLAS passes over TF32 at some small sizes, where eager's error would then not be TF32's."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            args = [*args[:-2], *map(rounded, args[-2:])]
        return func(*args, **kwargs or {})


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32")
@every_op
def test_the_accuracy_contract_holds(case, device):
    def check(arguments, draw):
        with AlwaysTF32():  # Around the gradients too.
            assert_meets_contract(case, arguments)

    for_samples(case, torch.float32, device, 6, check)
