"""Weights that are spread over ranks."""
