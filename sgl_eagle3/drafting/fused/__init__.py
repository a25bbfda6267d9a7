"""Lookup in Triton. `ngram`, `scoring` and `tree` follow the torch modules of the same names."""
