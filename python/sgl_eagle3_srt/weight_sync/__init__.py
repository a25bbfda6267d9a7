"""Keeps the head whole while the target's weights change."""
