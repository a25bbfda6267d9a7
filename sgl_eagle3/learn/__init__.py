"""Fine-tunes a served head on the server's own traffic."""
