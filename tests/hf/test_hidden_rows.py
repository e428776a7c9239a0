"""What opweld's implementations of attention and experts make of rows that are masked or sent elsewhere."""

import math

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from opweld.hf.interfaces.attention import attend
from opweld.hf.interfaces.experts import run_experts
from tests.models import tiny_model


def test_a_sequence_of_padding_under_a_position_bias_is_as_in_transformers(randn, device):
    q, k, v, bias = (randn(*shape, grad=False) for shape in [(2, 2, 20, 16)] * 3 + [(1, 2, 20, 20)])
    mask = torch.tensor([True, False], device=device).view(2, 1, 1, 1).expand(2, 1, 20, 20)
    ours, _ = attend(torch.nn.Module(), q, k, v, mask, position_bias=bias)
    expected, _ = sdpa_attention_forward(
        torch.nn.Module(), q.cpu(), k.cpu(), v.cpu(), mask.cpu(), position_bias=bias.cpu()
    )
    torch.testing.assert_close(ours.cpu(), expected)


@torch.no_grad()
def test_a_pair_whose_id_names_no_expert_adds_nothing_whatever_its_weight(randn, device):
    experts = tiny_model("mixtral", hidden_act="relu2", device=device).model.layers[0].mlp.experts
    x = randn(2, experts.down_proj.shape[1], grad=False)
    ids = torch.tensor([[1, -1], [0, len(experts.down_proj)]], device=device)
    weights = torch.tensor([[0.5, math.nan], [0.5, math.inf]], device=device)
    torch.testing.assert_close(
        run_experts(experts, x, ids, weights), run_experts(experts, x, ids[:, :1], weights[:, :1])
    )
