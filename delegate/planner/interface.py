"""A model's named inputs and outputs, and the checks on what a caller passes for them."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from delegate.errors import ConfigError, InputError, ModelError
from delegate.graph.graph import ChannelsLast, Model, PixelScaling, Signature
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import relabelled
from delegate.ir.dims import Symbolic
from delegate.ir.tensors import Array, DType, Operand, Quantization, format_shape
from delegate.planner.report import shown
from delegate.planner.shaping import Shapes
from delegate.text import counted, quoted, suggestion

ShapesByName = Mapping[str, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """An input or an output of a session."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    """A string is a dim that may change from run to run. Equal strings are proven equal."""
    quantization: Quantization | None
    pixel_scaling: PixelScaling | None = field(default=None, repr=False, compare=False)
    """For an input of a model that was fitted on images, the `mean` and `std` that they had."""


def find_signature(model: Model, name: str | None) -> Signature:
    """The named signature, or the main graph under its tensors' names, made unique."""
    if name is None:
        graph = model.graphs[0]
        inputs = unique_names([graph.tensors[index].name for index in graph.arguments], "input")
        outputs = unique_names([graph.tensors[index].name for index in graph.results], "output")
        return Signature(
            0,
            dict(zip(inputs, graph.arguments, strict=True)),
            dict(zip(outputs, graph.results, strict=True)),
        )
    if name not in model.signatures:
        listed = ", ".join(map(quoted, model.signatures)) or "none"
        raise ConfigError(f"{model.name} has no signature {quoted(name)}; it has {listed}")
    # Tools that cut a graph leave its signatures stale, which harms only those who use one.
    signature = model.signatures[name]
    graph = model.graphs[signature.graph]
    takes = sorted(signature.inputs.values())
    gives = set(signature.outputs.values())
    if takes != sorted(graph.arguments) or not gives.issubset(graph.results):
        raise ModelError(f"{model.name}: the signature {quoted(name)} does not match its graph")
    return signature


def with_one_entry_point(model: Model, name: str) -> Model:
    """The model with that signature alone. Its graph comes first, under the signature's names."""
    signature = find_signature(model, name)
    chosen = model.graphs[signature.graph]
    tensors = list(chosen.tensors)
    for tensor_name, index in (*signature.outputs.items(), *signature.inputs.items()):
        tensors[index] = replace(tensors[index], name=tensor_name)
    graphs = list(model.graphs)
    graphs[signature.graph] = replace(graphs[0], index=signature.graph)
    graphs[0] = replace(chosen, index=0, tensors=tuple(tensors))
    return replace(
        model,
        graphs=tuple(graphs),
        is_as_stored=model.is_as_stored and signature.graph == 0,
        signatures={name: replace(signature, graph=0)},
        channels_last=model.channels_last if signature.graph == 0 else ChannelsLast(),
    )


def with_scales_at_the_edges(inference: ShapeInference) -> Sequence[Operand]:
    """ONNX's tensors have no scale. An input or output gets the one that all its nodes give it."""
    graph, tensors = inference.graph, list(inference.tensors)
    edges = (*graph.inputs, *graph.outputs)
    found: dict[int, set[Quantization | None]] = {
        i: set() for i in edges if tensors[i].type.kind in ("int8", "uint8", "int16", "uint16")
    }
    for fragment in filter(None, inference.decomposed.values() if found else ()):
        for x in (x for step in fragment.steps for x in (*step.reads, *step.outputs)):
            if isinstance(x.key, int) and x.key in found:
                found[x.key].add(x.type.quantization)
    for index, (quantization, *others) in ((i, own) for i, own in found.items() if own):
        if quantization and quantization.axis is None and not others:
            tensors[index] = relabelled(tensors[index], quantization)
    return tensors


def describe_tensors(
    names: Mapping[str, int], tensors: Sequence[Operand]
) -> tuple[TensorInfo, ...]:
    types = {name: tensors[index].type for name, index in names.items()}
    return tuple(
        TensorInfo(
            name=name,
            dtype=tensor.dtype,
            shape=shown(tensor.shape),
            quantization=tensor.quantization,
        )
        for name, tensor in types.items()
    )


def shapes_by_tensor(
    option: str, given: ShapesByName | None, model: Model, signature: Signature
) -> Shapes:
    """Checks `input_shapes` or `max_shapes`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(
            f"{option} must map input names to shapes, but is a {type(given).__name__}"
        )
    check_names(given, signature.inputs, f"{option}: ")
    shapes = {}
    for name, sizes in given.items():
        tensor = model.graphs[signature.graph].tensors[signature.inputs[name]]
        try:
            shape = tuple(map(operator.index, sizes))
        except TypeError:
            shape = (-1,)
        # A file stores an input of unknown rank as it does a scalar.
        is_open = option == "input_shapes" and not tensor.rank
        if min(shape, default=0) < 0 or (len(shape) != tensor.rank and not is_open):
            raise InputError(
                f"{option}: {quoted(name)} is {tensor.type}, so it needs"
                f" {counted(tensor.rank, 'whole number')}"
                f" of 0 or more, but got {sizes!r}"
            )
        if shape:
            shapes[signature.inputs[name]] = shape
    return shapes


def arrays_by_tensor(
    given: Any, signature: Signature, tensors: Sequence[Operand]
) -> dict[int, Array]:
    """Checks a run's inputs: a mapping, a list in input order, or one array."""
    names = signature.inputs
    if not isinstance(given, dict | Mapping):
        listed = given if isinstance(given, list | tuple) else [given]
        if len(listed) != len(names):
            expected = f"{counted(len(names), 'input')} ({', '.join(map(quoted, names))})"
            raise InputError(f"expected {expected}, but got {len(listed)}")
        given = dict(zip(names, listed, strict=True))
    elif given.keys() != names.keys():
        check_names(given, names)
        missing = (f"{quoted(n)} ({tensors[i].type})" for n, i in names.items() if n not in given)
        raise InputError(f"expected but not given: {', '.join(missing)}")
    arrays = {}
    sizes: dict[Symbolic, tuple[int, str, int]] = {}
    for name, index in names.items():
        tensor = tensors[index]
        arrays[index] = array = _as_array(name, given[name], tensor)
        if array.shape != tensor.shape:
            _check_shape(name, array, tensor, sizes)
    return arrays


def check_names(given: Iterable[object], inputs: Collection[str], prefix: str = "") -> None:
    for name in given:
        if name not in inputs:
            expected = ", ".join(map(quoted, inputs)) or "none"
            hint = suggestion(str(name), inputs)
            raise InputError(f"{prefix}there is no input {quoted(name)}; expected {expected}{hint}")


def _as_array(name: str, value: Any, tensor: Operand) -> Array:
    """An array must have the right type. Python's own numbers take it, if they can."""
    if type(value) is np.ndarray and value.dtype == tensor.dtype:
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(_expected(name, tensor, "a ragged list")) from None
    is_plain = isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic)
    problem = _mismatch(name, array, tensor)
    if is_plain and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(tensor.dtype)
        rounds = tensor.dtype.kind in "fc"
        lost = np.isinf(converted) & np.isfinite(array) if rounds else converted != array
        if not lost.any():
            return converted
        problem = f"input {quoted(name)}: {array[lost][0]} does not fit {tensor.dtype}"
    elif array.dtype.newbyteorder("=") == tensor.dtype:
        return array.astype(tensor.dtype, copy=False)
    elif array.dtype.kind in "OSU" and array.ndim == 0:
        problem = _expected(name, tensor, f"a {type(value).__name__}")
    if tensor.is_quantized and array.dtype.kind == "f":
        problem += f"; quantize it with {tensor.quantization}"
    raise InputError(problem)


def _check_shape(
    name: str, array: Array, tensor: Operand, sizes: dict[Symbolic, tuple[int, str, int]]
) -> None:
    if array.ndim != tensor.rank:
        raise InputError(_mismatch(name, array, tensor))
    for axis, (dim, length) in enumerate(zip(tensor.shape, array.shape, strict=True)):
        if isinstance(dim, int) and dim != length:
            raise InputError(_mismatch(name, array, tensor))
        if isinstance(dim, Symbolic):
            first, other, other_axis = sizes.setdefault(dim, (length, name, axis))
            if first != length:
                raise InputError(
                    f"{_mismatch(name, array, tensor)}: the model needs axis {axis} to equal"
                    f" axis {other_axis} of {quoted(other)}, which is {first}"
                )


def _mismatch(name: str, array: Array, tensor: Operand) -> str:
    return _expected(name, tensor, f"{array.dtype}{format_shape(array.shape)}")


def _expected(name: str, tensor: Operand, given: str) -> str:
    return f"input {quoted(name)}: expected {tensor.type}, but got {given}"


def unique_names(names: Sequence[str], kind: str) -> list[str]:
    """An unnamed tensor is called `kind_POSITION`, and a repeated name gets `_1`, `_2`, ...."""
    taken = set(names)
    unclaimed = set(names) - {""}
    result = []
    suffixes: Counter[str] = Counter()
    for position, name in enumerate(names):
        base = candidate = name or f"{kind}_{position}"
        while name not in unclaimed and candidate in taken:
            suffixes[base] += 1
            candidate = f"{base}_{suffixes[base]}"
        unclaimed.discard(name)
        taken.add(candidate)
        result.append(candidate)
    return result
