"""If, Loop and Scan, which run on the host and call the graphs in their attributes."""

from collections.abc import Callable, Mapping

from onnx import NodeProto

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.onnx.nodes import Library
from delegate.graph.host.control_flow import Body, If, Loop, Scan, Walk
from delegate.ops import Op
from delegate.text import counted


def _branch(node: NodeProto, bodies: Mapping[str, Body], library: Library) -> Op:
    then, otherwise = (
        _body(bodies, n, 0, len(node.output)) for n in ("then_branch", "else_branch")
    )
    return If(then=then, otherwise=otherwise)


def _loop(node: NodeProto, bodies: Mapping[str, Body], library: Library) -> Op:
    carried = len(node.input[2:])
    if len(node.output) < carried or not all(node.input[2:]):
        raise ModelError("each carried value needs an input and an output")
    body = _body(bodies, "body", 2 + carried, 1 + len(node.output))
    number, condition = ((1,) * body.graph.tensors[i].rank for i in body.graph.inputs[:2])
    return Loop(body=body, carried=carried, counter_shapes=(number, condition))


def _scan(node: NodeProto, bodies: Mapping[str, Body], library: Library) -> Op:
    if library.opsets[""] < 9:
        raise UnsupportedError("Scan is supported from opset 9")
    attributes = {attribute.name: attribute for attribute in node.attribute}
    scanned = attributes["num_scan_inputs"].i
    carried = len(node.input) - scanned
    if scanned < 1 or not 0 <= carried <= len(node.output) or not all(node.input):
        raise ModelError(f"num_scan_inputs is {scanned}, which does not fit its inputs and outputs")

    def walks(side: str, length: int) -> tuple[Walk, ...]:
        names = (f"scan_{side}_axes", f"scan_{side}_directions")
        axes, directions = (attributes[n].ints if n in attributes else [0] * length for n in names)
        if not len(axes) == len(directions) == length:
            raise ModelError(f"{' and '.join(names)} must have {length} entries each")
        return tuple(zip(axes, map(bool, directions), strict=True))

    return Scan(
        body=_body(bodies, "body", len(node.input), len(node.output)),
        carried=carried,
        reads=walks("input", scanned),
        writes=walks("output", len(node.output) - carried),
    )


def _body(bodies: Mapping[str, Body], name: str, inputs: int, outputs: int) -> Body:
    body = bodies.get(name)
    if body is None or (inputs + len(body.captures), outputs) != (
        len(body.graph.inputs),
        len(body.graph.outputs),
    ):
        raise ModelError(
            f"its {name} must have {counted(inputs, 'input')} and {counted(outputs, 'output')}"
        )
    return body


CONTROL_FLOW: dict[str, Callable[[NodeProto, Mapping[str, Body], Library], Op]] = {
    "If": _branch,
    "Loop": _loop,
    "Scan": _scan,
}
