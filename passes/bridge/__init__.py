"""Whole modules, from and to torch. Only this package and ``ir`` touch ``torch._C``.

``types`` and ``signatures`` describe TorchScript to the IR; the other modules translate between
torch's graphs and modules and ours.
"""
