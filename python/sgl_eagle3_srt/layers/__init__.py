"""Corrections to SGLang's own layers."""
