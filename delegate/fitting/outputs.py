"""Gives a model other outputs: inner tensors, or the parts of a concatenated one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from delegate.errors import ConfigError
from delegate.graph.graph import ChannelsLast, Node, Signature
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.interface import unique_names
from delegate.session.parsed import ParsedModel
from delegate.text import quoted, suggestion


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
    """Each output that a concatenation makes gives way to its parts, and those to theirs."""
    inference = parsed.planning(None).inferences[0]
    results = inference.graph.results
    writers = {i: node for node in inference.graph.nodes for i in node.operation.outputs}
    parts, waiting, seen = [], list(reversed(results)), set()
    while waiting:
        if (index := waiting.pop()) not in seen:
            seen.add(index)
            own = _parts(inference, writers, index)
            waiting += reversed(own)
            parts += [] if own else [index]
    if parts == list(results):
        raise ConfigError(f"split_outputs: no output of {parsed.model.name} is a concatenation")
    return _with_results(parsed, parts)


def _parts(inference: ShapeInference, writers: Mapping[int, Node], index: int) -> Sequence[int]:
    """Looks back through reshapes and transposes, so a part has the shape that was joined."""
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
