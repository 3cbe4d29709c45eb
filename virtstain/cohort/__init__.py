"""Many slides, on one device or many."""
