"""Activations and their derivatives, for any kernel or epilogue."""
