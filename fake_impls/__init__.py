"""Argument checks and output layouts.

Each function here is an op's schema, its fake implementation and the first step of its real call, so the three cannot
disagree. It allocates the outputs and leaves them unwritten.
"""
