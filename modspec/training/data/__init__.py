"""Reads data as people have it, and serves it in batches."""
