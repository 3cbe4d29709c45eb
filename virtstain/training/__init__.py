"""Training, distilling and probing models."""
