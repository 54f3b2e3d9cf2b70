"""The one way to make operations, which records the source nodes that they came from."""
