"""Shows what quantization did: to each op, to the numbers, and to size and speed."""

from .comparison import Comparison, compare
from .explanation import Explanation, explain

__all__ = ["Comparison", "Explanation", "compare", "explain"]
