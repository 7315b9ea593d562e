"""Passes that leave the float results as they were, in the simplest graph."""
