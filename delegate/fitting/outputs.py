"""Gives a model other outputs, and finds those whose parts no one scale can hold."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from delegate.errors import ConfigError
from delegate.graph.graph import ChannelsLast, Graph, Signature, Step
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.planner.interface import unique_names
from delegate.rules.quantization.quantizer import is_float32
from delegate.rules.quantization.statistics import Statistics
from delegate.session.parsed import ParsedModel
from delegate.text import quoted, suggestion

_JOINS = ("CONCATENATION", "PACK")
_UNEVEN = 8
"""Beside a part so many times its size, one keeps 5 of 8 bits."""


def with_outputs(parsed: ParsedModel, names: Sequence[str] | str) -> ParsedModel:
    """Cut at those tensors. A node's name stands for its outputs."""
    graph = parsed.model.graphs[0]
    written = [index for node in graph.nodes for index in node.operation.outputs]
    by_name = {node.name: node.operation.outputs for node in graph.nodes if node.name}
    by_name |= {graph.tensors[index].name: (index,) for index in written}
    chosen: list[int] = []
    for name in [names] if isinstance(names, str) else names:
        if name not in by_name:
            problem = f"{parsed.model.name} computes no tensor {quoted(name)}"
            raise ConfigError(f"outputs: {problem}{suggestion(str(name), by_name)}")
        chosen += by_name[name]
    return _with_results(parsed, chosen)


def with_split_outputs(parsed: ParsedModel) -> ParsedModel:
    """Each output that a concatenation makes gives way to its parts."""
    inference = parsed.planning(None).inferences[0]
    results = inference.graph.results
    parts = [part for index in results for part in _parts(inference, index) or [index]]
    if parts == list(results):
        raise ConfigError(f"split_outputs: no output of {parsed.model.name} is a concatenation")
    return _with_results(parsed, parts)


def _parts(inference: ShapeInference, index: int) -> Sequence[int]:
    """Looks back through reshapes and transposes, so a part has the shape that was joined."""
    writers = {i: node for node in inference.graph.nodes for i in node.operation.outputs}
    while node := writers.get(index):
        ops = inference.ops(node)
        varying = [i for i in node.operation.reads if inference.tensors[i].data is None]
        if any(op.name == "CONCATENATION" for op in ops) and len(varying) > 1:
            return varying
        if len(varying) != 1 or not all(
            op.storage == "view" or op.name == "TRANSPOSE" for op in ops
        ):
            break
        (index,) = varying
    return ()


def _with_results(parsed: ParsedModel, results: Sequence[int]) -> ParsedModel:
    model = parsed.model
    graph = model.graphs[0]
    results = list(dict.fromkeys(results))
    cut = replace(graph, outputs=(*results, *graph.outputs[len(graph.results) :]))
    names = unique_names([graph.tensors[index].name for index in results], "output")
    signatures = {
        key: Signature(0, signature.inputs, dict(zip(names, results, strict=True)))
        for key, signature in model.signatures.items()
        if signature.graph == 0
    }
    layout = ChannelsLast(inputs=model.channels_last.inputs)
    changed = replace(
        model,
        graphs=(cut, *model.graphs[1:]),
        signatures=signatures,
        channels_last=layout,
        is_as_stored=False,
    )
    return replace(parsed, model=changed)


def uneven_joins(graph: Graph, seen: Mapping[Hashable, Statistics]) -> list[Step]:
    """The steps from each concatenation of parts that differ much in size, to the output that it
    ends in. They are left in float, so that each part keeps a scale of its own."""
    joins: dict[Hashable, Step] = {}
    for x in graph.output_values[: len(graph.results)]:
        for path in _paths_to_uneven_joins(graph, x, seen):
            joins.update((step.id, step) for step in path)
    return list(joins.values())


def _paths_to_uneven_joins(
    graph: Graph, x: Value, seen: Mapping[Hashable, Statistics]
) -> Iterator[list[Step]]:
    step = graph.writer(x)
    if not (step and is_float32(x) and (step.definition.moves_data or step.op in _JOINS)):
        return
    parts = [y for y in step.reads if y.key in seen]
    peaks = [max(seen[y.key].highs.max(), -seen[y.key].lows.min()) for y in parts]
    if len(peaks) > 1 and max(peaks) > _UNEVEN * min(peak or max(peaks) for peak in peaks):
        yield [step]
    for part in parts:
        yield from ([step, *path] for path in _paths_to_uneven_joins(graph, part, seen))
