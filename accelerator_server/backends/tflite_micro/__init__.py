"""A Device that is a real runtime: TFLite Micro, with its reference kernels."""
