"""Drawing, on arrays."""
