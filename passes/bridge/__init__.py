"""Whole modules, from and to torch. Only this package and ``ir`` touch ``torch._C``."""
