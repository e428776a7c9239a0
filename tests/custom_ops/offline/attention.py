from functools import partial

import torch

from tests.custom_ops.offline import blank


def attention(head_size, mask=None, dtype=torch.bfloat16, q_len=1024, **options):
    q, k, v = (blank(1, heads, length, head_size, dtype=dtype) for heads, length in ((8, q_len), (2, 1024), (2, 1024)))
    mask = mask and blank(1, 1, q_len, 1024, dtype=mask)
    noise = blank(1, 8, q_len + 1024, dtype=torch.int32) if options.get("dropout_p") else None
    return {"q": q, "k": k, "v": v, "mask": mask, "noise": noise, **options}


def uneven(head_size, value_size):
    return attention(head_size, **_MASKED) | {"v": blank(1, 2, 1024, value_size)}


def varlen(head_size, dtype=torch.bfloat16, **options):
    q, k, v = (blank(1024, heads, head_size, dtype=dtype).transpose(0, 1) for heads in (8, 2, 2))
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": blank(5, dtype=torch.int32), "bottom_right": True, **options}


_CAUSAL, _MASKED = {"causal": True}, {"mask": torch.float32, "softcap": 30.0, "dropout_p": 0.1}

CALLS = {
    **{
        f"attention-d{size}-{name}": ("flash_attention", partial(attention, size, **options), True)
        for size in (64, 128, 256)
        for name, options in {"causal": _CAUSAL, "mask": _MASKED}.items()
    },
    "attention-d1024-mask": ("flash_attention", partial(attention, 1024, **_MASKED), True),
    **{
        f"attention-d{size}-float32": ("flash_attention", partial(attention, size, torch.bool, torch.float32), True)
        for size in (64, 256)
    },
    "attention-d40-264": ("flash_attention", partial(uneven, 40, 264), True),
    "attention-d264-40": ("flash_attention", partial(uneven, 264, 40), True),
    "attention-d512-kept": ("flash_attention", partial(attention, 512, q_len=2560, **_CAUSAL), False),
    "attention-d512-float32": ("flash_attention", partial(attention, 512, dtype=torch.float32), False),
    **{
        f"attention-d{size}-decode": ("flash_attention", partial(attention, size, torch.float32, q_len=1), False)
        for size in (128, 256)
    },
    "varlen-alibi": ("varlen_attention", partial(varlen, 128, alibi_slopes=blank(4, 8, dtype=torch.float32)), True),
}


def short(**more):
    return {name: blank(64, 512, 12, 64).transpose(1, 2) for name in "qkv"} | more


def short_varlen():
    operands = {name: blank(16384, 12, 64).transpose(0, 1) for name in "qkv"}
    return operands | {"cu_seqlens_q": blank(65, dtype=torch.int32)}


CALLS |= {
    "attention-short": ("flash_attention", short, False),
    "attention-padded": ("flash_attention", lambda: short(mask=blank(64, 1, 1, 512, dtype=torch.bool)), False),
    "attention-bias": ("flash_attention", lambda: short(mask=blank(1, 12, 512, 512)), False),
    "attention-d512-saved": ("flash_attention", partial(attention, 512, **_CAUSAL), True),
    "attention-d128-dropout": ("flash_attention", partial(attention, 128, dropout_p=0.1, **_CAUSAL), True),
    "varlen-short": ("varlen_attention", short_varlen, False),
}
