"""Tells which outputs hold a score for each class."""

from delegate.ir.tensors import Array


def class_scores(output: Array) -> Array | None:
    """The output as [examples, classes], if all its other dims are 1."""
    is_score = output.dtype.kind == "f" or (output.dtype.kind in "iu" and output.itemsize <= 2)
    sizes = output.shape[1:] or output.shape
    classes = [dim for dim in sizes if dim != 1]
    if not is_score or len(classes) != 1 or not output.size:
        return None
    return output.reshape(-1, classes[0])
