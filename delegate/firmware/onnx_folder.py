"""The folder for a chip that takes ONNX: the compiled file, and the manifest.

An ONNX model is compiled as it is, with its external data, at the planned shapes. Its weights may
take 1 GiB. No file is written if the compiler would take a node that it is known to get wrong.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from delegate.device.client.checked import malformed
from delegate.device.protocol import MISCOMPUTED, Compilation
from delegate.errors import PlacementError, UnsupportedError
from delegate.firmware import checks, manifest
from delegate.firmware.edges import check_fixed_shapes
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.dims import is_static
from delegate.planner.planning import Planning
from delegate.planner.report import shown
from delegate.planner.toolchain.compiling import CompiledModel, compiled_model, is_qdq
from delegate.session.parsed import ParsedModel
from delegate.text import counted, listed, printable

_ONNX_START = b"\x08"


def onnx_folder(
    name: str, parsed: ParsedModel, source: Planning, *, is_full: bool
) -> dict[str, bytes]:
    """Its files by name. With `is_full`, no node may be left to the CPU."""
    assert source.target
    info = source.target.info
    if not info.dynamic_shapes:
        check_fixed_shapes(source)
    compiled = compiled_model(source, source.schedules())
    if compiled is None:
        raise _takes_nothing(source)
    compilation = compiled.compile_for_deployment()
    _check_result(compiled, compilation, is_full=is_full)

    suffix = "onnx" if compilation.content.startswith(_ONNX_START) else "bin"
    files = {f"{name}.{suffix}": compilation.content, **manifest.config_file(compilation)}
    main = compiled.file.first_inferences()[compiled.file.signature.graph]
    facts = {
        **manifest.origin_facts(name, parsed, compiled, compilation),
        "arena_bytes": None,
        "memory": None,
        **manifest.timing_facts(compiled, compilation),
        "inputs": list(_edges(main, compiled.file.signature.inputs)),
        "outputs": list(_edges(main, compiled.file.signature.outputs)),
        "pixel_scaling": manifest.pixel_scaling(parsed),
        "left_to_cpu": manifest.left_to_cpu(compiled),
        "op_map": manifest.op_map(compiled, compilation),
        "notes": list(_notes(compiled, compilation)),
        "failures": [],
    }
    return manifest.with_manifest(files, facts)


def _takes_nothing(source: Planning) -> UnsupportedError:
    assert source.target
    return UnsupportedError(
        f"{source.model.name}: {source.target.info.name} takes none of its nodes;"
        " `delegate explain` gives the reasons"
    )


def _check_result(compiled: CompiledModel, compilation: Compilation, *, is_full: bool) -> None:
    if not any(schedule.partitions for schedule in compiled.schedules.values()):
        raise _takes_nothing(compiled.source)
    left = compiled.left_to_host
    miscomputed = [node_id for node_id, reason in left.items() if reason.code == MISCOMPUTED]
    if miscomputed:
        heading = (
            f"{compiled.source.model.name}: the compiled file could give wrong results, since the"
            f" compiler takes {counted(len(miscomputed), 'node')} with a known fault, which"
            " cannot be kept on the CPU in this file; compile what `delegate fit` or"
            " `delegate export` writes from it:"
        )
        raise UnsupportedError(_with_reasons(heading, compiled, miscomputed))
    if is_full and left:
        heading = f"require_full is set, but the CPU would run {counted(len(left), 'node')}:"
        raise PlacementError(_with_reasons(heading, compiled, list(left)))
    if not compilation.content:
        raise malformed("compile gave no file")


def _with_reasons(heading: str, compiled: CompiledModel, node_ids: list[int]) -> str:
    lines = [heading]
    for node_id in node_ids:
        nodes = compiled.source_nodes([node_id]) or [compiled.nodes[node_id]]
        reason = compiled.left_to_host[node_id]
        lines.append(f"  {listed(map(str, nodes), 'and')}: {printable(reason.message)}")
    return "\n".join(lines)


def _notes(compiled: CompiledModel, compilation: Compilation) -> Iterator[str]:
    if compilation.content == compiled.content:
        yield "the compiler has no binary of its own, so the file is the model that it has checked"
    if compiled.left_to_host:
        left = [compiled.nodes[node_id] for node_id in compiled.left_to_host]
        left.sort(key=is_qdq)
        yield f"the CPU runs {checks.named(left)}, so load the file with the fallback to it on"
    yield from checks.placement_notes(compiled, has_self_test=False)


def _edges(main: ShapeInference, named: Mapping[str, int]) -> Iterator[dict[str, Any]]:
    for position, (name, index) in enumerate(named.items()):
        tensor = main.tensors[index]
        shape = shown(tensor.shape)
        size = (
            math.prod(map(int, shape)) * tensor.dtype.itemsize if is_static(tensor.shape) else None
        )
        scales, zero_points = _quantization(main, index)
        yield {
            "name": name,
            "index": position,
            "dtype": tensor.dtype.name,
            "shape": list(shape),
            "bytes": size,
            "scales": scales,
            "zero_points": zero_points,
        }


def _quantization(main: ShapeInference, index: int) -> tuple[list[float], list[int]]:
    """ONNX states it only in the node that dequantizes the tensor, or that quantizes to it."""
    for node in main.graph.nodes:
        operation = node.operation
        is_dequantized = node.op == "DequantizeLinear" and operation.reads[0] == index
        is_quantized = node.op == "QuantizeLinear" and index in operation.outputs
        if not (is_dequantized or is_quantized):
            continue
        parameters = [main.tensors[i].data for i in operation.reads[1:]]
        constants = [data.ravel().tolist() for data in parameters if data is not None]
        if len(constants) == len(parameters):
            scales, *zero_points = constants
            return scales, zero_points[0] if zero_points else [0] * len(scales)
    return [], []
