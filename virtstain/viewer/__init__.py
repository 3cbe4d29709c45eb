"""A browser viewer for source, virtual and real slides, served on loopback."""
