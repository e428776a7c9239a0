"""Dense matrix products of any size, and linear layers with what surrounds them fused in."""
