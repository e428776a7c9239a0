"""The short causal convolution that comes before linear attention."""
