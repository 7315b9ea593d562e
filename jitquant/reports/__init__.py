"""Shows what quantization did: to each op, to the numbers, and to size and speed."""

from .benchmarking import Benchmark, benchmark
from .comparison import Comparison, compare
from .explanation import Explanation, explain

__all__ = ["Benchmark", "Comparison", "Explanation", "benchmark", "compare", "explain"]
