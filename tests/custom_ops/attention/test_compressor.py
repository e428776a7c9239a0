"""The compressor against transformers' modules, whole and in pieces."""

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

pytestmark = pytest.mark.newest


@pytest.mark.parametrize(
    ("layer_type", "coff", "pieces"),
    [("compressed_sparse_attention", 2, (1, 2, 18, 1, 6)), ("heavily_compressed_attention", 1, (127, 1, 3, 125))],
)
@torch.no_grad()
def test_any_split_gives_the_entries_of_transformers(layer_type, coff, pieces, device):
    sizes = {"hidden_size": 16, "head_dim": 32, "q_lora_rank": 8, "index_n_heads": 2, "index_head_dim": 16}
    config = DeepseekV4Config(**sizes, num_hidden_layers=1, layer_types=[layer_type], mlp_layer_types=["moe"])
    module, length = v4.DeepseekV4Attention(config, 0).compressor.to(device), sum(pieces)
    for parameter in module.parameters():
        parameter.normal_(std=0.4)
    x, ratio = torch.randn(1, length, 16, device=device), module.compress_rate
    positions = torch.arange(length, device=device)
    # Newer releases take the running counts of tokens, and give an angle for each channel and not for each pair.
    is_newer = hasattr(v4, "DeepseekV4Compressor")
    rest = (torch.arange(length + 1, device=device)[None],) if is_newer else (None, 0)
    expected = module(x, x[..., :8], positions[None], *rest)[0][:, 0, : length // ratio]
    tables = module.rotary_emb(x, positions[None] * ratio, "compress")
    cos, sin = (table.repeat_interleave(1 if is_newer else 2, -1) for table in tables)

    def compress(start, count, state=None, **layout):
        rows = slice(start // ratio, start // ratio - (-count // ratio))
        entries = torch.ops.opweld.compressor(
            *(x[:, start : start + count], module.kv_proj.weight, module.gate_proj.weight, state),
            *(module.position_bias, module.kv_norm.weight, sin[:, rows], cos[:, rows]),
            **{"rope_head_dim": sin.shape[-1], "cmp_ratio": ratio, "coff": coff, **layout},
        )
        return entries[:, : (start + count) // ratio - start // ratio]

    torch.testing.assert_close(compress(0, length), expected)
    # A ring of two pages, which the table names again and again.
    state = torch.full((3, coff * ratio // 2, 64 * coff), torch.nan, device=device)
    table = torch.tensor([[1, 2] * 4], device=device)
    starts = [sum(pieces[:index]) for index in range(len(pieces))]
    entries = [
        compress(start, count, state, state_block_table=table, start_pos=positions[start, None])
        for start, count in zip(starts, pieces, strict=True)
    ]
    torch.testing.assert_close(torch.cat(entries, 1), expected)
    assert state[0].isnan().all()
