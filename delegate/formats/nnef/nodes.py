"""Gathers operations into source nodes, and gives each node its decomposition."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.errors import OpError, TooLargeError
from delegate.formats.nnef.integers import in_integers, real
from delegate.formats.nnef.operations import OPERATIONS
from delegate.formats.nnef.parsing import Document, Invocation
from delegate.formats.nnef.quantization import QuantizationParameters
from delegate.formats.nnef.tensors import ELEMENTS
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.tensors import Array

DECLARATIONS = ("external", "variable")
_LITERALS = {float: "scalar", int: "integer", bool: "logical"}


@dataclass(frozen=True)
class Statement:
    """One node: an operation, or all those that a call of the file's own fragment stands for."""

    op: str
    calls: Sequence[Invocation]
    writes: Sequence[str]

    @property
    def reads(self) -> list[str]:
        """The tensors that its calls take from outside it, each once."""
        written = {name for call in self.calls for name in call.writes}
        read = dict.fromkeys(name for call in self.calls for name in call.reads)
        return [name for name in read if name not in written]


def groups(document: Document, known: Collection[str]) -> Iterator[Statement]:
    """In execution order. A statement's operations come in a run, as the parser evaluates it.

    Only `known` operations, which have decompositions, share a node.
    """
    calls = [call for call in document.calls if call.op not in DECLARATIONS]
    position = {name: i for i, call in enumerate(calls) for name in call.writes}
    last_read = {name: i for i, call in enumerate(calls) for name in call.reads}
    done = 0
    for names, fragment in document.statements:
        end = max((position.get(name, -1) + 1 for name in names), default=0)
        run = calls[done:end]
        done = max(done, end)
        # An operation after the fragment's last result is unused, but may read its inner tensors.
        written = [name for call in run for name in call.writes]
        read_later = [name for name in written if last_read.get(name, -1) >= end]
        if (
            fragment
            and run
            and all(name in position for name in names)
            and all(call.op in known for call in run)
        ):
            yield Statement(fragment, run, list(dict.fromkeys([*names, *read_later])))
        else:
            yield from (Statement(call.op, [call], call.writes) for call in run)
    yield from (Statement(call.op, [call], call.writes) for call in calls[done:])


def literal(value: float) -> Array:
    return np.array(value, ELEMENTS[_LITERALS[type(value)]])


@dataclass(frozen=True)
class Decomposer:
    """Between nodes, a tensor that graph.quant puts on an 8-bit grid is stored as integers."""

    types: Mapping[str, str]
    quantizations: Mapping[str, QuantizationParameters]
    unrounded: Collection[str]
    """Tensors that no decomposition writes, so that their readers must round them."""
    floats: Collection[str]
    """Tensors that a caller or the host reads."""

    def run(self, group: Statement, emit: Builder, *inputs: Value) -> list[Value]:
        values = {
            name: self._taken(emit, name, x) for name, x in zip(group.reads, inputs, strict=True)
        }
        for call in group.calls:
            try:
                values.update(zip(call.writes, self._results(emit, call, values), strict=True))
            except OverflowError:
                raise TooLargeError("its attributes give a dim that is past 32 bits") from None
            except OpError as error:
                if call.op == group.op:
                    raise
                raise type(error)(f"{call.op}: {error}") from None
        return [real(emit, values[n]) if n in self.floats else values[n] for n in group.writes]

    def _taken(self, emit: Builder, name: str, x: Value) -> Value:
        parameters = self.quantizations.get(name)
        if (
            parameters
            and not x.type.quantization
            and (name in self.unrounded or parameters.working_type())
        ):
            return parameters.rounded(emit, x)
        return x

    def _results(self, emit: Builder, call: Invocation, values: Mapping[str, Value]) -> list[Value]:
        def bound(argument: Any, as_real: bool) -> Any:
            if isinstance(argument, list):
                return [bound(item, as_real) for item in argument]
            x = values[argument] if isinstance(argument, str) else emit.constant(literal(argument))
            return real(emit, x) if as_real else x

        attributes = dict(call.attributes)
        if call.op in ("cast", "constant"):
            attributes["dtype"] = ELEMENTS[self.types[call.writes[0]]]
        elif call.op == "unstack":
            attributes["count"] = len(call.writes)
        quantizations = [self.quantizations.get(name) for name in call.writes]
        only = quantizations[0] if len(quantizations) == 1 else None
        integer_type = only.working_type() if only else None
        if integer_type:
            arguments = bound(call.arguments, as_real=False)
            if result := in_integers(emit, call.op, arguments, attributes, integer_type):
                return [result]
        returned = OPERATIONS[call.op](emit, *bound(call.arguments, as_real=True), **attributes)
        results = [returned] if isinstance(returned, Value) else returned
        if len(results) != len(quantizations):
            raise OpError(f"it gives {len(results)} results, but {len(quantizations)} are named")
        return [
            quantization.rounded(emit, result) if quantization else result
            for quantization, result in zip(quantizations, results, strict=True)
        ]
