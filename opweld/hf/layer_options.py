"""Tells a decoder that runs eagerly that its layers are compiled, so that it can hand them what the ops need."""

from contextvars import ContextVar

from opweld.graph_passes.options import Options

LAYER_OPTIONS: ContextVar[Options | None] = ContextVar("layer_options", default=None)
