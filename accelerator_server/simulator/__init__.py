"""A Device that follows a profile."""
