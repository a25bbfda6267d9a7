"""What a served head earns, and what to do about it. On plain numbers."""
