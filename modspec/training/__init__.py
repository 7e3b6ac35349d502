"""Training: data, the one loop, runs on disk, and sweeps."""
