"""Who failed first, and why. Pure functions."""
