"""From a plan to the reference graph, and on to a target's kernels."""
