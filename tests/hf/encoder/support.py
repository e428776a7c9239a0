import copy

import torch
import transformers

import opweld
from tests.graph_passes.harness import assert_close

VOCABULARY = 128
RIGHT = ("111111111111", "111100000000", "111111100000")
LEFT = tuple(row[::-1] for row in RIGHT)
HOLES = ("110111000110", "100000000001", "111111100000")
EMPTY_ROW = ("111110000000", "000000000000", "111111111111")
# The kernel, and the SDPA that float32 and the CPU get
ROUTES = {"varlen": {"opweld.policy": "always"}, "grid": {"opweld.disable": "attention"}}

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "embedding_size": 64,
    "intermediate_size": 96,
    "hidden_dim": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "pad_token_id": 1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "mask_token_id"), 2),
}
_SETTINGS = {
    "modernbert": {"local_attention": 4, "norm_bias": True},
    "eurobert": {"num_key_value_heads": 2},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
}


def encoder(family, device, head="", dtype=torch.float32, attention=None, **settings):
    config = transformers.AutoConfig.for_model(family, **_SIZES | _SETTINGS.get(family, {}) | settings)
    for name in [name for name in vars(config) if "dropout" in name and name not in settings]:
        if isinstance(getattr(config, name), float):
            setattr(config, name, 0.0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation=attention)
    # Unit gains, zero biases and near-uniform attention would hide many mistakes.
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device, dtype).eval()


def pair(family, device, head="", options=None, **settings):
    plain = encoder(family, device, head, **settings)
    return opweld.accelerate(copy.deepcopy(plain), options=options), plain


def batch(rows, device):
    mask = torch.tensor([list(map(int, row)) for row in rows])
    tokens = torch.randint(3, VOCABULARY, mask.shape).where(mask.bool(), 1)
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def tokens_in(rows):
    return "".join(rows).count("1")


def tensors_in(output):
    values = output.values() if isinstance(output, dict) else output
    return [tensor for value in values for tensor in (value if isinstance(value, tuple) else [value])]


def assert_equal_but_for_padding(actual, expected, mask, precision=None):
    assert type(actual) is type(expected)
    padded, wanted = mask.flatten(0, -2) == 0, []
    for ours, eagers in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if eagers.shape[:2] == padded.shape:
            assert not ours[padded].any()
            eagers = eagers.masked_fill(padded.view(*padded.shape, *[1] * (eagers.dim() - 2)), 0)
        wanted.append(eagers)
    for ours, eagers in zip(tensors_in(actual), wanted, strict=True):
        assert_close([ours], [eagers], precision)


def assert_alike(ours, plain, inputs, precision=None):
    with torch.no_grad():
        assert_equal_but_for_padding(ours(**inputs), plain(**inputs), inputs["attention_mask"], precision)


def assert_trains_alike(ours, plain, inputs):
    results = []
    for model in (ours.train(), plain.train()):
        model.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        results.append([loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)])
    assert len(results[0]) > 4
    assert_close(*results)
