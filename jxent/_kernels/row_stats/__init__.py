"""Softmax statistics of each row, with one merge and one JVP rule."""
