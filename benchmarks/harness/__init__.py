"""Runs and times trials."""
