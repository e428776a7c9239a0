"""The launches of `backward.py`, a chunk of tokens at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.attention.sparse import backward, config
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty

# A warp for each row, and for each piece of a row of the cache, sums with no exchange between warps.
_MOST_SCORES = 1024
_SUMMED_USES, _SUMMED_CHANNELS = 8, 256


def sparse_attn_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad_out: Tensor,
    q: Tensor,
    kv: Tensor,
    slots: Tensor,
    sinks: Tensor | None,
    scale: float,
) -> None:
    if 0 in (q.numel(), kv.numel(), slots.numel()):
        for output in outputs:
            output.zero_()
        return
    (dq, dkv, dsinks), (num_tokens, heads, size), device = outputs, q.shape, q.device
    tiles = config.backward_tiles(device_info(device), q.dtype, heads)
    width = ceil_div(slots.shape[1], tiles.block_n) * tiles.block_n
    slots = F.pad(slots.where(slots < len(kv), -1).clamp(min=-1).int(), (0, width - slots.shape[1]), value=-1)
    slots, chunk = slots.contiguous(), min(config.backward_chunk(q.dtype, heads, width, size), num_tokens)

    qk, dp = empty(q, (2, chunk, heads, width), torch.float32)
    p, ds = empty(q, (2, chunk, heads, width))
    grad_slots = empty(q, (chunk, width, size))
    sums = torch.zeros(kv.shape, dtype=torch.float32, device=device)
    by_token = None if sinks is None else empty(q, (num_tokens, heads), torch.float32)
    rows = torch.arange(len(kv) + 1, dtype=torch.int32, device=device)

    m_blocks, n_blocks, d_blocks = ceil_div(heads, tiles.block_m), width // tiles.block_n, ceil_div(size, tiles.block_d)
    product = {"SIZE": size, "BLOCK_K": tiles.block_k, "PRECISION": dot_precision(q.dtype)}
    product |= {"num_warps": tiles.num_warps, "num_stages": tiles.num_stages}
    for first in range(0, num_tokens, chunk):
        tokens, count = slice(first, first + chunk), min(chunk, num_tokens - first)
        common = {"slots": slots[tokens], "width": width, "NUM_HEADS": heads}
        inputs = {"q": strided(q[tokens]), "grad_out": strided(grad_out[tokens]), "VALUE_SIZE": grad_out.shape[2]}
        launch(
            backward.score_products, count * m_blocks * n_blocks, device, qk=qk, dp=dp, kv=strided(kv),
            BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, **inputs, **common, **product,
        )  # fmt: skip
        launch(
            backward.score_gradients, count * heads, device, p=p, ds=ds, qk=qk, dp=dp, sinks=contiguous(sinks),
            grad_sinks=None if by_token is None else by_token[tokens], scale=scale,
            BLOCK_N=min(power_of_two_above(width), _MOST_SCORES), num_warps=1, **common,
        )  # fmt: skip
        launch(
            backward.query_gradients, count * m_blocks * d_blocks, device, dq=dq[tokens], ds=ds, kv=strided(kv),
            scale=scale, BLOCK_M=tiles.block_m, BLOCK_D=tiles.block_d, **common, **product,
        )  # fmt: skip
        launch(
            backward.slot_gradients, count * n_blocks * d_blocks, device, grad_slots=grad_slots, p=p, ds=ds,
            scale=scale, BLOCK_N=tiles.block_n, BLOCK_D=tiles.block_d, **inputs, **common, **product,
        )  # fmt: skip
        named, order = slots[tokens].flatten().sort(stable=True)
        launch(
            backward.sum_uses, len(kv) * ceil_div(size, _SUMMED_CHANNELS), device, dkv=sums, grad_slots=grad_slots,
            order=order, starts=torch.searchsorted(named, rows), SIZE=size, BLOCK_K=_SUMMED_USES,
            BLOCK_D=_SUMMED_CHANNELS, num_warps=1,
        )  # fmt: skip
    dkv.copy_(sums)
    if by_token is not None:
        dsinks.copy_(by_token.sum(0))
