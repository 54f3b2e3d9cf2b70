"""Dims, tensor types, operations and graphs: what every other package speaks."""
