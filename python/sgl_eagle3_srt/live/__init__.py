"""A running server: its counters, swaps, pauses and recording, and the routes to them."""
