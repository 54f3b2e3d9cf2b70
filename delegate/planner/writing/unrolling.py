"""Unrolls the loops that a device cannot run as they are.

`fit` quantizes no loop, so a device that has no float layers gets none of a loop's work. And a loop
that stacks its results has shapes that only a run tells, which a device of static shapes refuses.
For those devices, each LSTM, GRU, RNN and counted loop of fixed length becomes ordinary operations,
up to `MOST_OPERATIONS` in all.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.host.control_flow import While
from delegate.graph.rewriting import compose
from delegate.graph.value import Value
from delegate.ir.dims import is_static
from delegate.ir.tensors import Operand, TensorType
from delegate.planner.target import Target
from delegate.planner.writing.acceptance import ask
from delegate.planner.writing.conversion import ModelConversion
from delegate.rules.legalizations.recurrent import MOST_UNROLLED
from delegate.rules.unrolling.cells import dense
from delegate.rules.unrolling.layers import frames_of
from delegate.rules.unrolling.loops import Unrolled, unrolled, uses_variable_tensors
from delegate.text import listed

_WIDTH = 16
"""Of the layer that a device is asked about."""


def unrolled_for(graph: Graph, target: Target | None) -> Unrolled:
    if target is None:
        return Unrolled(graph)
    takes_float_layers = cache(lambda: not ask(_float_layer(), target).refused)

    def is_wanted(loop: Step) -> bool:
        keeps_its_op = uses_variable_tensors(graph, loop)
        if takes_float_layers():
            return not (target.info.dynamic_shapes or keeps_its_op or _has_static_form(loop))
        return not keeps_its_op or bool(ask(graph.part([loop]), target).refused)

    return unrolled(graph, is_wanted)


def unrolling_notes(result: Unrolled, conversion: ModelConversion) -> Iterator[str]:
    for loop, why in result.left:
        nodes = listed(map(str, conversion.originals(sorted(loop.origins))), "and")
        yield f"The loop of {nodes} is not unrolled, and so stays in float: {why}."
    if result.moved_state:
        yield (
            "The state is now in resource variables. TFLite Micro needs MicroResourceVariables for"
            " those, and LiteRT's reset_all_variables does not clear them."
        )


def _has_static_form(loop: Step) -> bool:
    """Whether it has static shapes in a TFLite file."""
    if isinstance(loop.definition, While):
        return all(is_static(y.shape) for y in loop.outputs)
    frames = frames_of(loop)
    return isinstance(frames, int) and frames <= MOST_UNROLLED


def _float_layer() -> Graph:
    def layer(emit: Builder, x: Value) -> list[Value]:
        weights = np.ones((_WIDTH, _WIDTH), np.float32)
        return [dense(emit, x, weights, weights[0])]

    x = Value(object(), Operand(TensorType(np.dtype(np.float32), (1, _WIDTH))))
    fragment, outputs = compose([0], [x], layer)
    return Graph.of([x], fragment.graph_steps, outputs)
