"""Estimates whether one learning rate holds as a spec's params grow."""
