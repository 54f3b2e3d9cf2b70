"""The `accelerator` fixture."""
