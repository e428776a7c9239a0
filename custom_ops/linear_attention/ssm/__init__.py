"""The selective state-space layer of Mamba-2."""
