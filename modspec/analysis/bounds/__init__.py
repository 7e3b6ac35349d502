"""Certified bounds: what holds in the worst case."""
