"""What transformers calls by name."""
