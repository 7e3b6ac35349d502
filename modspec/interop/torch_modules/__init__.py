"""Turns a torch module into a spec: trace it, translate each operation, and write what is found."""
