"""jxent with TensorFlow's names, argument order and defaults. Results are JAX arrays.

`name` arguments are accepted and ignored.
"""

from jxent.tf import math, nn
from jxent.tf._top_level import accuracy, argsort, gather, sort

__all__ = ["accuracy", "argsort", "gather", "math", "nn", "sort"]
