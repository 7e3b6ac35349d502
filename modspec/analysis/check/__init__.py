"""Plans each weight's start and scale, and gives the verdict."""
