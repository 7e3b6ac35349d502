"""The check: masses, sizes, sensitivities and scales, and the verdict on them."""
