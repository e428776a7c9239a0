"""The private torch APIs that the passes use."""
