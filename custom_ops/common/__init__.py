"""Parts that the kernels of several families share. No op is defined here."""
