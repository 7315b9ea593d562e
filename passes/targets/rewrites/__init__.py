"""Passes that only some targets want."""
