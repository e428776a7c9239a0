"""An output layer and a function of its softmax: the cross-entropy, log-probabilities, or a divergence."""
