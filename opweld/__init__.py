"""Triton kernels, and a torch.compile backend that swaps them into unmodified models."""
