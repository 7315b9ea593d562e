"""Finds the tensors that one 8-bit range cannot hold. Passes in ``choosing.choose`` act on the findings."""
