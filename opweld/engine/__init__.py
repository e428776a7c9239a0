"""Continuous batching over a paged cache. It knows a model only as a `Program`, and does not import transformers."""
