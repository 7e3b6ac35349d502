"""What trains or runs a compiled model, and so needs torch."""
