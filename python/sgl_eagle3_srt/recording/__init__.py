"""Records the target's hidden states, for training."""
