"""EAGLE3 speculative decoding for SGLang: checked before it loads, and fast."""

__version__ = "0.1.0"
