"""A chip's cost model."""
