"""Addition, the activations and the transposing copy."""
