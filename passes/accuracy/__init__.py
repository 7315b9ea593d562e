"""Passes that keep a model's quality. They leave the ops that have a qconfig alone."""
