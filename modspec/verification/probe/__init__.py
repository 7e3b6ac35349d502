"""Measures, in real models of several sizes, what the check only estimates."""
