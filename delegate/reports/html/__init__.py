"""Writes reports as HTML pages that need nothing else."""
