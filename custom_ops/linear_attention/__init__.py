"""The gated delta net and Mamba-2."""
