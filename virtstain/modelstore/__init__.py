"""Models on disk: cards, weights, the built-ins, and import of checkpoints."""
