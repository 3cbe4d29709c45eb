"""Generated slides with a known marker."""
