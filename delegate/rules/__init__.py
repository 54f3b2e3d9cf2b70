"""Every rewrite of a graph, by family."""
