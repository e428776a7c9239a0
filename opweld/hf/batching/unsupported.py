"""The refusal of a model."""


class Unsupported(Exception):
    """Why the engine cannot run a model."""
