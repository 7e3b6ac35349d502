"""What generated models are built from."""
