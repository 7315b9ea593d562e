"""Loads, runs, compares and saves models."""
