"""Why a model cannot become firmware for a device, and what its user should know if it can."""

from collections.abc import Iterator, Sequence

from delegate.errors import ConfigError, UnsupportedError
from delegate.firmware.resolver import missing_ops
from delegate.firmware.self_test import computes, has_quantized_activations
from delegate.formats.tflite.schema import OPERATORS
from delegate.graph.graph import Node, describe
from delegate.planner.planning import Planning
from delegate.planner.target import Target
from delegate.planner.toolchain.compiling import CompiledModel, compiled_model, nodes_of
from delegate.text import counted, listed, printable, quoted

_MOST_NAMED = 5
_CUSTOM_OPS_WITH_KNOWN_NEEDS = ("ethos-u", "TFLite_Detection_PostProcess")


def check_target(target: Target) -> None:
    info = target.info
    if target.options.exclude:
        raise ConfigError("exclude: the compiler places the nodes of firmware, so leave it out")
    if info.compiler:
        return
    if info.timing and (compiler := info.timing.stands_in_for):
        raise ConfigError(
            f"{info.name} compiles with {compiler}, which is not installed where it runs"
        )
    raise ConfigError(
        f"{info.name} has no compiler; use a device that has one, such as ethos-u55 or tflite-micro"
    )


def deployable_model(source: Planning) -> CompiledModel:
    """Raises unless the device takes the model's types, and its host all that is left."""
    compiled = compiled_model(source, source.schedules())
    if compiled is None or _is_left_in_float(compiled):
        assert source.target
        raise UnsupportedError(
            f"{source.model.name}: {source.target.info.name} takes none of its layers, which are"
            " not quantized; quantize it with `delegate fit`, and compile the result"
        )
    if refusals := compiled.unrunnable:
        runtime = compiled.target.info.host_runtime
        lines = [
            f"{source.model.name}: the compiler leaves the host {counted(len(refusals), 'node')}"
            f" that {runtime} cannot run; `delegate fit` rewrites what it can:"
        ]
        for node_id, reason in refusals.items():
            lines.append(f"  {compiled.nodes[node_id]}: {printable(reason.message)}")
        raise UnsupportedError("\n".join(lines))
    return compiled


def _is_left_in_float(compiled: CompiledModel) -> bool:
    layers = {node.id for node in compiled.nodes if computes(node)}
    is_all_left = bool(layers) and layers <= compiled.left_to_host.keys()
    return is_all_left and not has_quantized_activations(compiled.file.model)


def placement_notes(compiled: CompiledModel, *, has_self_test: bool = True) -> Iterator[str]:
    taken = {node_id for node_id, reason in compiled.disagreements.items() if reason is None}
    taken |= _refused_constants(compiled)
    if nodes := [n for n in nodes_of(compiled.source.model) if n.id in taken and computes(n)]:
        outcome = " and fail the self-test" if has_self_test else ""
        yield (
            f"the compiler takes {named(nodes)}, which the device refuses when it is asked, so"
            f" the board may compute something else{outcome}; `delegate explain` gives the reasons"
        )


def _refused_constants(compiled: CompiledModel) -> set[int]:
    """A session computes such a node at load, but a file that is compiled as it is still has it."""
    if compiled.file is not compiled.source:
        return set()
    return {
        node_id
        for schedule in compiled.forecast.values()
        for node_id, (placement, reasons) in schedule.placements.items()
        if placement == "folded" and any(reason.context for reason in reasons)
        if node_id not in compiled.left_to_host
    }


def op_notes(ops: Sequence[str]) -> Iterator[str]:
    if missing := missing_ops(ops):
        yield (
            f"TFLite Micro has no kernel for {listed(map(quoted, missing), 'or')}; the resolver's"
            " header has a hook for yours"
        )
    known = {*OPERATORS.values(), *_CUSTOM_OPS_WITH_KNOWN_NEEDS}
    if unknown := [op for op in ops if op in missing or op not in known]:
        yield f"add to the arena what the kernels of {listed(map(quoted, unknown), 'and')} allocate"


def why_no_self_test(file: Planning) -> str | None:
    nodes = [each.graph.node(i) for each in file.inferences.values() for i in each.unsupported]
    if not nodes:
        return None
    return (
        f"there is no self-test, since we cannot compute {named(nodes)}; `delegate.load` takes a"
        " function for each custom op"
    )


def named(nodes: Sequence[Node]) -> str:
    """Without the line that made each, which may hold a path."""
    names = [describe(node.id, node.name, node.op) for node in nodes[:_MOST_NAMED]]
    if more := len(nodes) - len(names):
        names.append(f"{more} more")
    return listed(names, "and")
