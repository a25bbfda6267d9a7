"""The stages of benchmark/gpu.py."""
