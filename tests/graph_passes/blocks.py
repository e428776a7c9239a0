"""Transformer blocks in the styles of nanoGPT and gpt-fast."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, HEAD_SIZE, MAX_LENGTH = 64, 4, 16, 32


class NanoBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH))
        self.dropout = nn.Dropout(0.0)
        self.register_buffer("triangle", torch.ones(1, 1, MAX_LENGTH, MAX_LENGTH).tril())

    def forward(self, x):
        batch, length, width = x.size()
        projections = self.qkv(self.norms[0](x)).split(WIDTH, dim=2)
        q, k, v = (part.view(batch, length, HEADS, width // HEADS).transpose(1, 2) for part in projections)
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.triangle[:, :, :length, :length] == 0, float("-inf"))
        mixed = self.dropout(F.softmax(scores, dim=-1)) @ v
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(self.norms[1](x))


class FastBlock(nn.Module):
    """With its own KV cache, if it is given a batch size for one."""

    KV_HEADS = 2

    def __init__(self, cached_batch=0):
        super().__init__()
        self.gains = nn.Parameter(torch.rand(2, WIDTH) + 0.5)
        self.qkv, self.out = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)
        angles = torch.outer(torch.arange(MAX_LENGTH), 0.5 ** torch.arange(HEAD_SIZE // 2))
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], dim=-1))
        self.register_buffer("causal", torch.ones(MAX_LENGTH, MAX_LENGTH, dtype=torch.bool).tril())
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(cached_batch, self.KV_HEADS, MAX_LENGTH, HEAD_SIZE))

    def norm(self, x, gain):
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(x) * gain

    def rotate(self, x, turns):
        pairs = x.float().reshape(*x.shape[:-1], -1, 2)
        turns = turns.view(1, pairs.size(1), 1, pairs.size(3), 2)
        first = pairs[..., 0] * turns[..., 0] - pairs[..., 1] * turns[..., 1]
        second = pairs[..., 1] * turns[..., 0] + pairs[..., 0] * turns[..., 1]
        return torch.stack([first, second], -1).flatten(3).type_as(x)

    def forward(self, x, positions):
        batch, length, _ = x.shape
        projections = self.qkv(self.norm(x, self.gains[0])).split([WIDTH, WIDTH // 2, WIDTH // 2], dim=-1)
        q, k, v = (part.view(batch, length, -1, HEAD_SIZE) for part in projections)
        turns, mask = self.turns[positions], self.causal[None, None, positions]
        q, k, v = (heads.transpose(1, 2) for heads in (self.rotate(q, turns), self.rotate(k, turns), v))
        if len(self.keys):
            self.keys[:, :, positions], self.values[:, :, positions] = k, v
            k, v = self.keys, self.values
        k, v = (heads.repeat_interleave(HEADS // self.KV_HEADS, dim=1) for heads in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[..., : k.size(2)], dropout_p=0.0)
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, WIDTH))
        normed = self.norm(x, self.gains[1])
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))
