"""The back ends. ``registry`` finds one by name."""
