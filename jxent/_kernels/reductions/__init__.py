"""Sums and maxima of elementwise terms that are not written to memory."""
