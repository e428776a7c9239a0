"""Fused layers: norms, gated activations, RoPE, the loss and hyper-connections."""
