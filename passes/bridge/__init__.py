"""The only package that touches ``torch._C``.

``types`` and ``signatures`` describe TorchScript to the IR; the other modules translate between
torch's graphs and modules and ours.
"""
