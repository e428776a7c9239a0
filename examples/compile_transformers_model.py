"""Compile an unmodified transformers model, see what was fused, and check its logits against eager."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import opweld

device = "cuda" if torch.cuda.is_available() else "cpu"
# Small and random, so that nothing is downloaded. A model from `from_pretrained` works the same way.
config = Qwen3Config(vocab_size=1024, hidden_size=256, intermediate_size=512, num_hidden_layers=1)
model = AutoModelForCausalLM.from_config(config).to(device)
tokens = torch.randint(config.vocab_size, (2, 64), device=device)

print(opweld.explain(model, tokens))

# By default only what is known to pay is fused, and on a CPU nothing is.
compiled = torch.compile(model, backend="opweld", options={"opweld.policy": "always"})
with torch.no_grad():
    logits, expected = compiled(tokens).logits, model(tokens).logits
torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
print(f"Largest difference from eager: {(logits - expected).abs().max():.1e}")
