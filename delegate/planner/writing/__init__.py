"""Plans a graph for a file: what `export`, `fit` and `shrink` share."""
