"""`load`, and the one place where any form of a model is accepted."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from delegate.errors import ConfigError
from delegate.formats import ModelSource, pytorch
from delegate.graph.graph import Model
from delegate.graph.host.custom import CustomOps
from delegate.planner.interface import ShapesByName, TensorInfo, find_signature, shapes_by_tensor
from delegate.session.parsed import ParsedModel, parse_file
from delegate.text import counted, printable, quoted

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class LoadedModel:
    """What `load` returns. Any number of functions, sessions and threads may share it."""

    _parsed: ParsedModel

    @property
    def signature(self) -> str | None:
        """The entry point that was chosen. None stands for the main graph."""
        return self._parsed.signature

    @property
    def signatures(self) -> tuple[str, ...]:
        """All the entry points that the file names."""
        return tuple(self._parsed.model.signatures)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._interface[0]

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._interface[1]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "name": self._parsed.model.name,
            "nodes": self._node_count,
            "signature": self.signature,
            "signatures": list(self.signatures),
            "inputs": [_tensor_dict(info) for info in self.inputs],
            "outputs": [_tensor_dict(info) for info in self.outputs],
        }

    def __str__(self) -> str:
        heading = f"{self._parsed.model.name}: {counted(self._node_count, 'node')}"
        if self.signature is not None:
            heading += f", signature {quoted(self.signature)}"
        lines = [heading]
        lines += [f"  input {_tensor_text(info)}" for info in self.inputs]
        lines += [f"  output {_tensor_text(info)}" for info in self.outputs]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<LoadedModel {self._parsed.model.name}>"

    @cached_property
    def _interface(self) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
        return self._parsed.planning(None).interface()

    @property
    def _node_count(self) -> int:
        return sum(len(graph.nodes) for graph in self._parsed.model.graphs)


@runtime_checkable
class ResultWithModel(Protocol):
    """A result that has a model's file in memory, as `Fitted` does."""

    @property
    def content(self) -> bytes: ...


ModelLike = ModelSource | LoadedModel | ResultWithModel | ParsedModel | Model
"""A path, the bytes of a file, or what `load` or `fit` returned."""


def load(
    model: ModelLike,
    *,
    custom_ops: CustomOps | None = None,
    example_inputs: Any = None,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
) -> LoadedModel:
    """Reads a model once. Every function that takes a model takes the result, with its options.

    A `signature` or `input_shapes` that is given to such a function replaces the one given here.

    A PyTorch module that was trained for quantization keeps its scales, so `fit` needs no data for
    it. Give it as it is after `prepare_qat`, `prepare_qat_fx`, `prepare_qat_pt2e` or
    `convert_pt2e`, once it has seen data. A copy is converted, with its batch norms folded. What
    `convert` and `convert_fx` return cannot be exported, so give the module from before them.

    Args:
        model: The path of a TFLite, ONNX or NNEF model, the bytes of its file, a PyTorch module,
            or what `fit` returned.
        custom_ops: A function for each custom op, by name. It takes an array per input, and
            `options` (the node's bytes) if it has such a parameter. It returns an array, or a list.
            Where the file gives an output no rank, the function is tried once on zeros.
        example_inputs: For a `torch.nn.Module`, which is exported on them.
        signature: The entry point to use, with its names for the inputs and outputs. Without one,
            the main graph is used, under its tensors' names.
        input_shapes: Fixes these inputs' shapes, or resizes inputs that were saved static.
    """
    parsed = parse(
        model,
        custom_ops=custom_ops,
        example_inputs=example_inputs,
        signature=signature,
        input_shapes=input_shapes,
    )
    return LoadedModel(parsed)


def parse(
    model: ModelLike,
    *,
    custom_ops: CustomOps | None = None,
    example_inputs: Any = None,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
) -> ParsedModel:
    """Reads the model, unless it has been read already, and checks the options against it."""
    parsed = _read(model, custom_ops, example_inputs)
    if signature is None:
        signature = parsed.signature
    if input_shapes is None:
        input_shapes = parsed.input_shapes
    entry = find_signature(parsed.model, signature)
    shapes_by_tensor("input_shapes", input_shapes, parsed.model, entry)  # raises for a bad one
    if input_shapes is not None:  # the caller may go on to change its own mapping
        input_shapes = {name: tuple(shape) for name, shape in input_shapes.items()}
    return replace(parsed, signature=signature, input_shapes=input_shapes)


def _read(model: ModelLike, custom_ops: CustomOps | None, example_inputs: Any) -> ParsedModel:
    if isinstance(model, LoadedModel):
        model = model._parsed  # noqa: SLF001 (this module's own class)
    if isinstance(model, Model):
        model = ParsedModel(model)
    if isinstance(model, ParsedModel):
        if custom_ops or example_inputs is not None:
            option = "custom_ops" if custom_ops else "example_inputs"
            raise ConfigError(f"the model is loaded already; give {option} to delegate.load")
        return model
    if pytorch.is_live(model):
        parsed = parse_file(pytorch.as_file(model, example_inputs), custom_ops)
        return replace(parsed, module_class=type(model).__name__)
    if example_inputs is not None:
        raise ConfigError("example_inputs is for a torch.nn.Module")
    if isinstance(model, ResultWithModel):
        return parse_file(model.content, custom_ops)
    return parse_file(model, custom_ops)


def _tensor_dict(info: TensorInfo) -> dict[str, Any]:
    return {"name": info.name, "dtype": info.dtype.name, "shape": list(info.shape)}


def _tensor_text(info: TensorInfo) -> str:
    return f"{printable(info.name)}: {info.dtype}[{', '.join(map(str, info.shape))}]"
