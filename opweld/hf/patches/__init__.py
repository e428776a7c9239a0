"""Replacements for models' code, which act only while Dynamo traces for this backend."""
