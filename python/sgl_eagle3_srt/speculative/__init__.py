"""The EAGLE3 worker and its graph runners, the same on every device."""
