"""The process that holds LiteRT's interpreters, so that a crash in native code ends only this."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from delegate.ir.tensors import Array

Kernels = Literal["xnnpack", "reference"]


@dataclass(frozen=True)
class LiteRtSetup:
    kernels: Kernels = "xnnpack"
    library: str | None = None
    """The path of an external delegate."""
    options: tuple[tuple[str, str], ...] = ()


class _Interpreters:
    def __init__(self, runtime: LiteRtSetup) -> None:
        from ai_edge_litert import interpreter

        self._litert, self._runtime = interpreter, runtime
        self._loaded: dict[object, _Loaded] = {}
        if runtime.library:
            ctypes.CDLL(runtime.library)  # LiteRT would print a traceback for one that is missing
        self._delegates()

    def _delegates(self) -> list[Any]:
        library, options = self._runtime.library, dict(self._runtime.options)
        return [self._litert.load_delegate(library, options)] if library else []

    def _interpreter(self, content: bytes) -> Any:
        resolvers = self._litert.OpResolverType
        if self._runtime.kernels == "reference":
            resolver = resolvers.BUILTIN_REF
        elif self._runtime.library:
            resolver = resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        else:
            resolver = resolvers.AUTO
        return self._litert.Interpreter(
            model_content=content,
            experimental_delegates=self._delegates(),
            experimental_op_resolver_type=resolver,
            num_threads=1,
        )

    def ready(self) -> None:
        """Answers once LiteRT and the library are loaded."""

    def objection(self, content: bytes) -> str | None:
        try:
            interpreter = self._interpreter(content)
            interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            return f"LiteRT refuses it: {error}"
        if self._runtime.library:
            from delegate.litert.hook import undelegated

            if left := undelegated(interpreter):
                return f"the delegate library does not take its {left[0]}"
        return None

    def load(self, key: object, content: bytes) -> None:
        self._loaded[key] = _Loaded(self._interpreter(content))

    def run(self, key: object, inputs: Sequence[Array]) -> list[Array]:
        return self._loaded[key].run(inputs)

    def drop(self, key: object) -> None:
        self._loaded.pop(key, None)


class _Loaded:
    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter
        self._inputs = [details["index"] for details in interpreter.get_input_details()]
        self._outputs = [details["index"] for details in interpreter.get_output_details()]
        self._shapes: list[tuple[int, ...]] | None = None

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreter
        if (shapes := [x.shape for x in inputs]) != self._shapes:
            self._shapes = None
            for index, shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, np.array(shape, np.int32))
            interpreter.allocate_tensors()
            self._shapes = shapes
        for index, x in zip(self._inputs, inputs, strict=True):
            if x.size:
                interpreter.set_tensor(index, x)
        interpreter.invoke()
        try:
            return [interpreter.get_tensor(index) for index in self._outputs]
        except ValueError:  # it gives no tensor that is empty
            return [
                interpreter.get_tensor(d["index"])
                if d["shape"].all()
                else np.zeros(d["shape"], d["dtype"])
                for d in interpreter.get_output_details()
            ]


def open_runtime(runtime: LiteRtSetup, abandoned: object) -> _Interpreters:
    """LiteRT cannot be interrupted."""
    return _Interpreters(runtime)
