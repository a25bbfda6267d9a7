"""Scores a head offline under each reading of its config, and finds the one it was trained with."""
