"""Puts recorders into a program, and reads what they saw."""
