"""Models that come from elsewhere, or go there."""
