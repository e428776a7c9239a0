"""Ops and models timed beside their peers. docs/cli.md describes the method."""
