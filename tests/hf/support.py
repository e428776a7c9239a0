import copy
import logging

import torch

import opweld
from tests.graph_passes.harness import assert_close
from tests.models import padded_batch, tiny_model

DETAILS = {"return_dict_in_generate": True, "output_logits": True}
QUANTIZABLE = {"head_dim": 64, "num_hidden_layers": 1}


def prompt(length, device, batch=2, new=4):
    inputs = padded_batch(batch, length, device)
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    return inputs | {"min_new_tokens": new, "max_new_tokens": new}


def twins(family, device, cache="16-bit", options=None, **overrides):
    plain = tiny_model(family, device=device, **overrides)
    return opweld.accelerate(copy.deepcopy(plain), cache, options), plain


def assert_generates_alike(ours, plain, **settings):
    actual, expected = (model.generate(**settings, **DETAILS) for model in (ours, plain))
    assert_close([actual.sequences, *actual.logits], [expected.sequences, *expected.logits])
    return actual, expected


def gradients_of(forward, model, **inputs):
    loss = forward(**inputs, labels=inputs["input_ids"]).loss
    return [
        loss,
        *torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True),
    ]


def notices(caplog):
    return [text for name, level, text in caplog.record_tuples if (name, level) == ("opweld", logging.WARNING)]
