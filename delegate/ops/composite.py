"""A named op that a file defines by a graph. A device that knows the name can run it whole."""

from collections.abc import Sequence

from delegate.ir.tensors import Operand
from delegate.ops.base import Inputs, Op
from delegate.ops.signatures import Signatures
from delegate.text import quoted


class Composite(Op, name="STABLEHLO_COMPOSITE"):
    """The graph stays with the client, so a simulated device refuses this, and gets its parts."""

    signatures = Signatures("any* -> any*")

    composite: str = ""
    version: int = 0
    options: str = "{}"
    """Its attributes, as JSON."""

    def refusal(self, inputs: Inputs, outputs: Sequence[Operand]) -> str | None:
        return f"there is no kernel for the composite {quoted(self.composite)}"
