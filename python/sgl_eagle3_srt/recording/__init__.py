"""Records the target's hidden states and the server's traffic, for training."""
