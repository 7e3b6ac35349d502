"""Grids of short runs, and the learning rate that they point to."""
