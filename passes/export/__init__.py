"""Passes that suit a program to another runtime."""
