"""Passes that leave out the rows which nobody reads, and run a batch in groups of samples."""
