"""Optional Triton kernels."""
