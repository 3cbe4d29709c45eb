"""The staining engine."""
