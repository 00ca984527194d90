"""Passes over arrays of the logits' size, each with a reference and any tuned implementations."""
