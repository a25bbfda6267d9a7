"""Prompts in, servable head out."""
