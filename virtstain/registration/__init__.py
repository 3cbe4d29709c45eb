"""Aligning serial sections, with no learned weights and no hints."""
