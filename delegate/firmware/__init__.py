"""What `compile` writes: the compiled file, its C sources, a self-test and a manifest."""
