"""Generators and their fast forms."""
