"""Measures EAGLE3 beside plain decoding, on two real servers reached over HTTP."""
