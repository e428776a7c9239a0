"""A linear layer and the cross-entropy of its logits."""
