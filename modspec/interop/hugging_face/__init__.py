"""Language models of the `transformers` library."""
