"""Ops and models timed beside their baselines. docs/cli.md describes the method."""
