"""Outputs that become inputs of the next run, as a decoder's cache does."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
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
        _check_names("output", names, entry.outputs)
        _check_names("input", names.values(), entry.inputs)
        if len(set(names.values())) < len(names):
            raise ConfigError("carry: two outputs go to one input")
        for output, target in names.items():
            given = tensors[entry.outputs[output]].type
            taken = tensors[entry.inputs[target]].type
            if not _may_fit(given, taken):
                raise ConfigError(
                    f"carry: {quoted(output)} is {given}, but {quoted(target)} is {taken}"
                )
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
        # The shapes must fit together. Checking stand-ins leaves the server's tensors unfetched.
        shaped = {
            n: np.broadcast_to(np.zeros((), arrays[i].dtype), arrays[i].shape)
            for n, i in self._entry.inputs.items()
        }
        arrays_by_tensor(shaped, self._entry, self._tensors)
        return arrays

    def kept(self, values: Values) -> dict[Hashable, Any]:
        results = ((target, values[output]) for output, target in self.pairs)
        return {("carried", i): x.copy() if isinstance(x, np.ndarray) else x for i, x in results}


def _check_names(side: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ConfigError(
                f"carry: there is no {side} {quoted(name)}{suggestion(str(name), known)}"
            )


def _may_fit(given: TensorType, taken: TensorType) -> bool:
    """False only if they are sure to differ. A symbolic dim may turn out to be any size."""
    if given.dtype != taken.dtype or len(given.shape) != len(taken.shape):
        return False
    for a, b in zip(given.shape, taken.shape, strict=True):
        if isinstance(a, int) and isinstance(b, int) and a != b:
            return False
    return True


def _start(kind: TensorType, sizes: Mapping[Dim, int]) -> Array:
    """Zeros. A dim that no other input has is the past's length, which is 0, or a batch of 1."""
    shape = []
    for axis, dim in enumerate(kind.shape):
        is_batch = axis == 0 and not is_static(kind.shape[1:])
        shape.append(dim if isinstance(dim, int) else sizes.get(dim, 1 if is_batch else 0))
    zero = kind.quantization.zero_points[0] if kind.quantization else 0
    return np.full(shape, zero, kind.dtype)
