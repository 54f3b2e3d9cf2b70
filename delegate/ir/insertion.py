"""Why an operation was added that is no source node's own work."""

from dataclasses import dataclass
from enum import Enum


class Purpose(Enum):
    """Each value completes "inserted for ...". An Insertion's details fill its gaps."""

    HYBRID_WEIGHTS = "float input with {} weights"
    PACKED_WEIGHTS = "{} weights"
    FLOAT16_WEIGHTS = "weights that are stored in float16"
    UNSIGNED_WEIGHTS = "int8 weights that are stored as uint8"
    CONVERSION = "a change from {} to {}"
    ROWS = "rows as deep as the weights"
    KEPT_DIMENSIONS = "the dimensions that are kept"
    EQUAL_RANKS = "operands of equal rank"
    COPY = "a copy"

    OTHER_RANK = "an operand of another rank"
    """Between two nodes that take one tensor at different ranks."""
    OTHER_LAYOUT = "an operand in another layout"
    OTHER_SCALES = "integers that are read with other scales than they were written with"
    """Only ONNX leaves it to each node to say what its integers mean."""
    OTHER_INDEX_TYPE = "indices that are read in another type than they were written in"

    EDGE_LAYOUT = "the layout of an input or output"
    WIDER_TYPE = "a type that LiteRT does not compute in"
    KERNEL_QUANTIZATION = "a quantization that LiteRT's kernel does not take"
    CONTROL_FLOW = "control flow"
    LATE_PREPARATION = "a branch that LiteRT must not prepare before it is taken"


@dataclass(frozen=True, slots=True)
class Insertion:
    """`str()` of it is the phrase that reports and op maps show."""

    purpose: Purpose
    details: tuple[object, ...] = ()

    def __str__(self) -> str:
        return self.purpose.value.format(*self.details)
