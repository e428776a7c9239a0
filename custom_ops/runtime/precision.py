"""How float32 operands are multiplied."""

import torch


def dot_precision(dtype: torch.dtype) -> str:
    """For `tensor_cores.dot` in an op on `dtype`. It follows torch's own setting for float32 matmuls.

    A 16-bit op's float32 intermediates need no rounding: cut off, they still have as many bits as its inputs.
    """
    if dtype != torch.float32:
        return "tf32"
    return "rounded_tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
