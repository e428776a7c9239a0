"""Traces and compiles one of a model's equal layers, and uses the result for the others."""
