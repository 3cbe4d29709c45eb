"""Results as files and web pages."""
