"""A custom op that the user's own NumPy function computes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from delegate.device.protocol import Reason
from delegate.errors import OpError
from delegate.graph.host.base import HostContext, HostOp, as_declared
from delegate.ir.dims import Shape, is_static, static
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.text import counted

CustomOps = Mapping[str, Callable[..., Any]]
"""By the op's name in the file."""

COMPILERS = {
    "ethos-u": "by Vela",
    "edgetpu-custom-op": "for the Edge TPU",
    "EPContext": "by an execution provider of ONNX Runtime",
}
"""The custom ops in which vendors' compilers hide a model's nodes."""


def already_compiled(op_name: str) -> str:
    return f"the file is already compiled {COMPILERS[op_name]}; give the original model instead"


class Custom(HostOp):
    placement = "cpu"
    reason = Reason("custom", "it is a custom op, which runs on the CPU as the function given")

    function: Callable[..., Any]
    given: tuple[Operand | None, ...]
    """The inputs as the file declares them."""
    declared: tuple[TensorType, ...]
    """The outputs as the file declares them."""
    unranked: tuple[bool, ...]
    """For each output, whether the file leaves even its rank open, as converters often do."""
    tried: dict[tuple[int, ...], list[int]] = field(default_factory=dict, compare=False)
    """The ranks that the function gave, by those of its inputs."""

    def infer(self, env: ShapeEnv, *inputs: Operand | None) -> list[Shape]:
        """The file's shapes are trusted unless an input has been resized."""
        resized = [
            given
            for operand, given in zip(inputs, self.given, strict=True)
            if operand and given and operand.shape != given.expected_shape
        ]
        foreseen = not any(is_static(given.shape) for given in resized)
        shapes = []
        for position, tensor in enumerate(self.declared):
            if self.unranked[position]:
                shapes.append(env.unknown_shape(self._ranks(inputs)[position]))
            elif resized and (is_static(tensor.shape) or not foreseen):
                shapes.append(env.unknown_shape(len(tensor.shape)))
            else:
                shapes.append(as_declared(env, tensor.shape))
        return shapes

    def run(self, context: HostContext, *inputs: Array | None) -> list[Array]:
        return self._call(inputs)

    def _ranks(self, inputs: Sequence[Operand | None]) -> list[int]:
        """Only the function knows, so it is tried on zeros. If it fails, the guess is scalars."""
        key = tuple(operand.rank for operand in inputs if operand)
        if key not in self.tried:
            samples = [
                operand and given and _sample(operand, given)
                for operand, given in zip(inputs, self.given, strict=True)
            ]
            try:
                with np.errstate(all="ignore"):
                    self.tried[key] = [array.ndim for array in self._call(samples)]
            except OpError:
                self.tried[key] = [0] * len(self.declared)
        return self.tried[key]

    def _call(self, inputs: Sequence[Array | None]) -> list[Array]:
        try:
            returned = self.function(*(x if x is None else x.copy() for x in inputs))
        except Exception as error:
            raise OpError(f"its function raised {type(error).__name__}: {error}") from error
        listed = returned if isinstance(returned, list | tuple) else [returned]
        if len(listed) != len(self.declared):
            raise OpError(
                f"its function gave {counted(len(listed), 'array')},"
                f" but the node has {counted(len(self.declared), 'output')}"
            )
        return [_converted(*pair) for pair in zip(listed, self.declared, strict=True)]


def with_options(function: Callable[..., Any], options: object) -> Callable[..., Any]:
    """A function that has a parameter called `options` gets the node's."""
    with suppress(ValueError):  # some built-in functions have no signature
        if "options" in inspect.signature(function).parameters:
            return partial(function, options=options)
    return function


def _sample(operand: Operand, given: Operand) -> Array:
    if operand.data is not None and operand.data.dtype != object:
        return operand.data
    stored = given.expected_shape if given.rank == operand.rank else static(operand.shape)
    pairs = zip(operand.shape, stored, strict=True)
    return np.zeros([dim if isinstance(dim, int) else size for dim, size in pairs], operand.dtype)


def _converted(value: Any, tensor: TensorType) -> Array:
    """NumPy widens results freely, so floats are rounded to the type, and integers must fit it."""
    array = np.asarray(value)
    if array.dtype.kind in "biufc" and (array.dtype.kind != "c" or tensor.dtype.kind == "c"):
        with np.errstate(all="ignore"):
            converted = array.astype(tensor.dtype)
        if tensor.dtype.kind in "fc" or np.array_equal(converted, array):
            return converted
    raise OpError(f"its function gave {array.dtype} values that {tensor} cannot hold")
