"""Requests in text, on the engine: what `opweld serve` and `opweld generate --prompts` are made of."""
