"""NumPy kernels. Each is prepared once for its constants, then bound to shapes and buffers."""
