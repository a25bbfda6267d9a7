"""Scores a head offline under other settings, and finds those that it was trained with."""
