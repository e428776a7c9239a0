from functools import partial

import torch

from tests.custom_ops.offline import blank


def modulation(width, dtype, add=False):
    shift, scale, gate = blank(2, 1, 3 * width, dtype=dtype).chunk(3, -1)
    arguments = {"x": blank(2, 64, width), "scale": scale, "shift": shift, "eps": 1e-6}
    return arguments | {"residual": blank(2, 64, width), "gate": gate} if add else arguments


def normed_heads(heads, layout, across_heads=False, **options):
    x, weight = blank(1, 64, heads, 128).transpose(1, 2), blank(heads * 128 if across_heads else 128)
    table = blank(64, options.get("rotary_dim", 128), dtype=torch.float32)
    operands = {"q": x, "k": x, "cos": table, "sin": table, "q_weight": weight, "k_weight": weight}
    return operands | {"eps": 1e-6, "layout": layout, "across_heads": across_heads, **options}


CALLS = {
    "modulated-flux": ("modulated_norm", partial(modulation, 3072, torch.bfloat16), False),
    "modulated-wan": ("add_modulated_norm", partial(modulation, 1536, torch.float32, add=True), False),
    "qk-norm-flux": ("qk_norm_rope", partial(normed_heads, 24, "interleaved"), False),
    "qk-norm-wan": ("qk_norm_rope", partial(normed_heads, 40, "interleaved", across_heads=True), False),
    "qk-norm-partial": ("qk_norm_rope", partial(normed_heads, 16, "half", rotary_dim=32), False),
}
