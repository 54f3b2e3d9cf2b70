"""Rules that run several nodes as one operation."""
