"""Compares the outputs of two models, and judges them against one table of thresholds."""
