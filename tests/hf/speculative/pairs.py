"""Tiny models with drafters that agree with them some of the time."""

import copy

import torch

import opweld
from tests.models import padded_batch, tiny_model


@torch.no_grad()
def pair(family, kind, device="cpu", **overrides):
    model = tiny_model(family, tie_word_embeddings=False, **overrides)  # tied, it would repeat one token
    model.generation_config.eos_token_id = None
    if kind == "model":
        drafter = _disturbed(copy.deepcopy(model), 0.01)
    else:
        # The latest token now says much about the next, and the head starts from little else.
        model.get_input_embeddings().weight.mul_(15)
        drafter = _disturbed(opweld.MTPHead(model), 0.03)
        drafter.fc.weight.diagonal().add_(2)
        drafter.body.norm.load_state_dict(model.get_decoder().norm.state_dict())
    return model.to(device), drafter.to(device)


def _disturbed(module, amount):
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=amount)
    return module


def prompts(length, device="cpu", batch=2, new=16):
    """The last is padded on the left."""
    inputs = padded_batch(batch, length, device)
    return inputs | {"attention_mask": inputs["attention_mask"].flip(1), "max_new_tokens": new}


def assert_decodes_alike(speculator, model, **call):
    result = speculator.generate(**call)
    assert result.sequences.tolist() == model.generate(**call).tolist()
    return result
