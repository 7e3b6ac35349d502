"""One run of `train`, and the folder that holds it."""
