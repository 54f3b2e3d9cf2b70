"""Outputs that become inputs of the next run, as a decoder's cache does."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.errors import ConfigError
from delegate.graph.graph import Signature
from delegate.ir.dims import Dim, is_static
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.planner.interface import arrays_by_tensor
from delegate.session.pipeline import Values
from delegate.text import quoted, suggestion


class Carry:
    def __init__(
        self, names: Mapping[str, str], entry: Signature, tensors: Sequence[Operand]
    ) -> None:
        if not isinstance(names, Mapping):
            raise ConfigError("carry maps the names of outputs to the names of inputs")
        for side, given, known in (
            ("output", names, entry.outputs),
            ("input", names.values(), entry.inputs),
        ):
            for name in (name for name in given if name not in known):
                raise ConfigError(
                    f"carry: there is no {side} {quoted(name)}{suggestion(str(name), known)}"
                )
        if len(set(names.values())) < len(names):
            raise ConfigError("carry: two outputs go to one input")
        for output, target in names.items():
            a, b = tensors[entry.outputs[output]].type, tensors[entry.inputs[target]].type
            gaps = (x - y for x, y in zip(a.shape, b.shape, strict=False) if isinstance(y, int))
            if (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)) or any(
                isinstance(gap, int) and gap for gap in gaps
            ):
                raise ConfigError(f"carry: {quoted(output)} is {a}, but {quoted(target)} is {b}")
        self._entry, self._tensors = entry, tensors
        self.pairs = [(entry.outputs[a], entry.inputs[b]) for a, b in names.items()]
        """Of tensors."""
        carried = set(names.values())
        self.rest = Signature(
            entry.graph,
            {name: i for name, i in entry.inputs.items() if name not in carried},
            {name: i for name, i in entry.outputs.items() if name not in names},
        )
        """What the caller gives and gets."""

    def inputs(self, given: Any, variables: Mapping[Hashable, Any]) -> Values:
        """A carried input that is given starts afresh from that value."""
        own = given.keys() - self.rest.inputs.keys() if isinstance(given, Mapping) else ()
        expected = {
            n: i for n, i in self._entry.inputs.items() if n in self.rest.inputs or n in own
        }
        arrays = arrays_by_tensor(given, replace(self.rest, inputs=expected), self._tensors)
        sizes = {
            d: n
            for i, x in arrays.items()
            for d, n in zip(self._tensors[i].shape, x.shape, strict=True)
        }
        for _, index in self.pairs:
            if index not in arrays:
                kept = variables.get(("carried", index))
                arrays[index] = _start(self._tensors[index].type, sizes) if kept is None else kept
        # The shapes must fit together. Stand-ins keep held tensors where they are.
        shaped = {
            n: np.broadcast_to(np.zeros((), arrays[i].dtype), arrays[i].shape)
            for n, i in self._entry.inputs.items()
        }
        arrays_by_tensor(shaped, self._entry, self._tensors)
        return arrays

    def kept(self, values: Values) -> dict[Hashable, Any]:
        results = ((target, values[output]) for output, target in self.pairs)
        return {("carried", i): x.copy() if isinstance(x, np.ndarray) else x for i, x in results}


def _start(kind: TensorType, sizes: Mapping[Dim, int]) -> Array:
    """Zeros. A dim that no other input has is the past's length, which is 0, or a batch of 1."""
    shape = [
        d if isinstance(d, int) else sizes.get(d, int(axis == 0 and not is_static(kind.shape[1:])))
        for axis, d in enumerate(kind.shape)
    ]
    return np.full(shape, kind.quantization.zero_points[0] if kind.quantization else 0, kind.dtype)
