"""Passes that make a program measure itself."""
