"""Lookup in Triton. `ngram` and `scoring` follow the torch modules of the same names."""
