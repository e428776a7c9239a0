from functools import partial

import torch

from tests.custom_ops.offline import blank


def layers(shapes, rank, rows=4096, **settings):
    call = {"x": blank(rows, 2048), "rounds_adapters": True} | settings
    for prefix, (outputs, inputs) in shapes.items():
        call[f"{prefix}weight"] = blank(outputs, inputs)
        if rank:
            call[f"{prefix}a"] = blank(rank, inputs, dtype=torch.float32)
            call[f"{prefix}b"] = blank(outputs, rank, dtype=torch.float32)
    return call


def with_dropout():
    return layers(QKV, 16, dropout_p=0.1, noise=blank(3, 4096 + 2048, dtype=torch.int32))


def decoding():
    call = layers(QKV, 16, rows=1, rounds_adapters=False)
    return (
        call
        | {f"{prefix}weight": None for prefix in QKV}
        | {f"{prefix}bias": blank(1, QKV[prefix][0]) for prefix in QKV}
    )


QKV = {"": (2048, 2048), "second_": (512, 2048), "third_": (512, 2048)}
MLP = {"gate_": (4096, 2048), "up_": (4096, 2048), "down_": (2048, 4096)}

CALLS = {
    "lora-mlp": ("gated_mlp", partial(layers, MLP, 16), True),
    "lora-float32": ("lora_linear", partial(layers, QKV, 32, rounds_adapters=False), True),
    "lora-float32-one-row": ("lora_linear", partial(layers, QKV, 16, rows=1, rounds_adapters=False), True),
    "lora-fp8": ("gated_mlp", partial(layers, MLP, 16, fp8=True), True),
    "lora-rank-256": ("lora_linear", partial(layers, {"": QKV[""]}, 256), True),
    "lora-dropout": ("lora_linear", with_dropout, True),
    "lora-decode": ("lora_linear", decoding, False),
}
