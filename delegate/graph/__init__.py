"""The graph of a model, the builder that makes operations, and shape inference."""
