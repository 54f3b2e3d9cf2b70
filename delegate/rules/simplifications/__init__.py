"""Rules that merge neighbouring operations, and drop those that do nothing."""
