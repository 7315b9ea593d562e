"""Analyses of where one range of 256 steps cannot hold a tensor. ``accuracy.protect`` acts on them."""
