"""Types, ops, kernels and the executor, shared by client and server."""
