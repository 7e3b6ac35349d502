"""Polar factors and norm bounds, without an SVD."""
