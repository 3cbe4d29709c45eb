"""Scores, on arrays."""
