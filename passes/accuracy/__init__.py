"""Passes that keep a model's quality. They leave literal requests alone."""
