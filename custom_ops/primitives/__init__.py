"""Drop-in replacements for torch's primitives."""
