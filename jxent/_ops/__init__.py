"""Formulas on row statistics, masks and reductions. They assume checked input."""
