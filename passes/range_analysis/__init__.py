"""Analyses of where one range of 256 steps cannot hold a tensor. ``choosing.protect`` acts on them."""
