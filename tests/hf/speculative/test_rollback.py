import pytest
import torch

from opweld.hf.speculative.decoder import Decoder
from opweld.hf.speculative.progress import Progress
from tests.models import padded_batch, tiny_model

ops = torch.ops.opweld


@torch.no_grad()
@pytest.mark.parametrize(
    ("widths", "dtype"), [((4,), torch.bfloat16), ((2, 1, 1), torch.float32)], ids=["verifying", "drafting"]
)
def test_the_states_have_the_bits_of_plain_steps(widths, dtype, device, monkeypatch):
    """Row b keeps b tokens. The steps are given the round's own inputs, since a product's bits depend on its rows."""
    model = tiny_model("qwen3_5_text", dtype=dtype, device=device, linear_num_key_heads=1, linear_num_value_heads=2)
    tokens = padded_batch(5, 10, device)["input_ids"]
    progress, mask = Progress(5, 16, tokens.device), torch.ones_like(tokens[:, :6])
    progress.restart(mask, new_tokens=5)
    decoder = Decoder(model, progress)
    decoder.prefill(tokens[:, :6], mask)
    states = decoder.cache.layers[0].states
    history, state = (tensor.clone() for tensor in states)

    cache = decoder.open_round()
    for step in tokens[:, 6:].split(widths, 1):
        decoder.step(step, cache)
    torch.testing.assert_close(states, [history, state], rtol=0, atol=0)
    if device == "cpu":  # The kernels are what is tested. The references sum in an order that depends on the shapes.
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    cache.commit(torch.arange(5, device=device))

    inputs, operands = torch.cat(cache.layers[0].inputs, 2), cache.layers[0].all_operands()
    for kept in range(5):
        if kept:
            token = slice(kept - 1, kept)
            history = torch.cat((history[..., 1:], inputs[..., token]), 2)
            ops.gated_delta_update(*(each[:, token] for each in operands), state, use_qk_l2norm_in_kernel=True)
        torch.testing.assert_close([tensor[kept] for tensor in states], [history[kept], state[kept]], rtol=0, atol=0)
