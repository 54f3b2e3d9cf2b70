"""Exports a module or an ExportedProgram to ONNX, with its state as variables."""

import re
from itertools import chain
from typing import Any

import torch
from onnx import ModelProto

from delegate.errors import ConfigError
from delegate.formats.onnx.variables import make_variables
from delegate.formats.pytorch.attributes import AttributePath, Snapshot, leaves, path_name
from delegate.formats.pytorch.examples import ExampleArguments
from delegate.formats.pytorch.fake_quantization import (
    has_observers,
    is_exported,
    refuse_packed_weights,
    with_fixed_scales,
)
from delegate.formats.pytorch.kept_scales import round_where_scales_are_kept
from delegate.formats.pytorch.state import WithExplicitState, find_state

_State = dict[AttributePath, torch.Tensor]


def export_module(module: torch.nn.Module, example_inputs: Any) -> ModelProto:
    """The module is left as it was, even if its `train` method changes its weights."""
    example = ExampleArguments.of(example_inputs)
    refuse_packed_weights(module)
    if not has_observers(module):
        return _export_for_inference(module, example)
    proto = _export_for_inference(with_fixed_scales(module), example)
    if not is_exported(module):
        round_where_scales_are_kept(proto)
    return proto


def _export_for_inference(module: torch.nn.Module, example: ExampleArguments) -> ModelProto:
    original = Snapshot(module)
    try:
        if not is_exported(module):  # such a one refuses `eval`
            module.eval()
        return _export(module, module, example)
    finally:
        original.restore()


def export_program(program: torch.export.ExportedProgram, example_inputs: Any) -> ModelProto:
    if example_inputs is not None:
        example = ExampleArguments.of(example_inputs)
    elif program.example_inputs is not None:
        example = ExampleArguments(*program.example_inputs)
    else:
        raise ConfigError("this ExportedProgram holds no example, so it needs example_inputs")
    return _export(program, program.module(), example)


def _export(model: Any, module: torch.nn.Module, example: ExampleArguments) -> ModelProto:
    """`module` is the model in a form that can be called."""
    state = find_state(module, example)
    program = _traced_with_state(module, example, state) if state else _traced(model, example)
    if missed := _written_in_place(program, module):
        state |= missed
        program = _traced_with_state(module, example, state)
    proto: ModelProto = program.model_proto
    if state:
        make_variables(proto, {path_name(path): x.cpu().numpy() for path, x in state.items()})
        _hide_the_wrapper(proto)
    return proto


def _traced(model: Any, example: ExampleArguments) -> Any:
    positional, named = example.copied()
    return torch.onnx.export(model, positional, kwargs=named, dynamo=True, verbose=False)


def _traced_with_state(module: torch.nn.Module, example: ExampleArguments, state: _State) -> Any:
    explicit = WithExplicitState(module, list(state))
    return _traced(explicit, ExampleArguments((), explicit.keywords(example, list(state.values()))))


def _written_in_place(program: Any, module: torch.nn.Module) -> _State:
    """The trace also shows writes that left their tensors as they were in the first calls."""
    written = {
        spec.target
        for spec in program.exported_program.graph_signature.output_specs
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
    }
    named = chain(
        module.named_buffers(remove_duplicate=False),
        module.named_parameters(remove_duplicate=False),
    )
    identities = {id(x) for name, x in named if name in written or f"wrapped.{name}" in written}
    return {path: x.detach().clone() for path, x in leaves(module).items() if id(x) in identities}


def _hide_the_wrapper(model: ModelProto) -> None:
    """Reports name a node's module by these scopes."""
    for node in model.graph.node:
        for note in node.metadata_props:
            if note.key == "pkg.torch.onnx.name_scopes":
                note.value = re.sub(r"'wrapped\b\.?", "'", note.value)
