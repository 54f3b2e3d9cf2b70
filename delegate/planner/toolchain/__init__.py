"""Asks a device's own compiler about a whole model, and its host's runtime about the rest."""
