"""A Device that is a real runtime: LiteRT, with its own kernels or a vendor's delegate."""
