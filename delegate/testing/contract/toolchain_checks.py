"""What the optional `compile` and `host_operations` must do. Each function is a check."""

from dataclasses import replace
from typing import Any, cast

from delegate.device.client import checked
from delegate.device.protocol import Compilation, CompilingDevice, DeviceInfo
from delegate.errors import ResultCode
from delegate.extras import needs_extra
from delegate.formats.tflite.support import obstacle
from delegate.formats.tflite.writer import write
from delegate.graph.graph import Graph
from delegate.graph.linking import model_of
from delegate.ir.model import AcceleratorModel
from delegate.ops.base import UnknownOp
from delegate.planner.linker import Origin, graph_of
from delegate.planner.toolchain.files import FORMAT_NAMES
from delegate.rules.legalize import Legalizer
from delegate.testing.contract.samples import Sample
from delegate.testing.contract.subject import (
    Check,
    DeviceUnderTest,
    InapplicableError,
    failing,
    require,
    require_sound,
)
from delegate.text import counted

_AMPLE_SRAM_BYTES = 2**20


def compiling(subject: DeviceUnderTest) -> None:
    sample, content, operators = _first_file(subject)

    def compiled(**options: Any) -> Compilation:
        compilation = checked.compilation(subject.device, content, operators, **options)
        require_sound(compilation.verdicts, sample)
        return compilation

    whole = compiled()
    require(whole.content, "compile gave no file, though figures_only was not set")
    with failing("compiling what is no model", ResultCode.BAD_DATA, ResultCode.OP_FAILED):
        cast(CompilingDevice, subject.device).compile(b"This is no model. " * 8)
    figures = compiled(figures_only=True)
    require(_figures(figures) == _figures(whole), "figures_only changes the verdicts or the sizes")
    for choice in ({"sram_bytes": _AMPLE_SRAM_BYTES}, {"least_sram": True}):
        compiled(figures_only=True, **choice)


def host_verdicts(subject: DeviceUnderTest) -> None:
    def ask(model: AcceleratorModel) -> list[bool]:
        verdicts = cast(CompilingDevice, subject.device).host_operations(model)
        count = len(model.operations)
        require(
            len(verdicts) == count, f"{counted(len(verdicts), 'verdict')} for {count} operations"
        )
        require_sound(verdicts, sample)
        return [verdict.accepted for verdict in verdicts]

    unknown = UnknownOp(unknown_name="NO_SUCH_OP", problem="unknown")
    runs_any = False
    for sample in subject.samples():
        accepted = ask(sample.model)
        require(ask(sample.model) == accepted, "two queries about the host got different verdicts")
        if all(accepted) and not runs_any:
            runs_any = True
            first, second = sample.model.operations
            edited = replace(sample.model, operations=(first, replace(second, definition=unknown)))
            require(ask(edited) == [True, False], "the host must refuse NO_SUCH_OP, and only that")
    require(runs_any, "the host runs none of the sample models")


def _first_file(subject: DeviceUnderTest) -> tuple[Sample, bytes, int]:
    """The first accepted sample that the format can hold, its file, and its count of operators."""
    file_format = subject.device.info().file_format
    as_file = _as_onnx if file_format == "onnx" else _as_tflite
    for sample in subject.samples():
        if subject.accepts(sample.model):
            origins = [Origin((i,), None) for i in range(len(sample.model.operations))]
            if written := as_file(graph_of(sample.model, origins)):
                return sample, *written
    name = FORMAT_NAMES[file_format]
    raise InapplicableError(f"the device accepts no sample model that {name} can hold")


def _as_tflite(graph: Graph) -> tuple[bytes, int] | None:
    (legal,), problems = Legalizer(obstacle).legalized([graph])
    return None if problems else (b"".join(write(model_of(legal))), len(legal.nodes))


def _as_onnx(graph: Graph) -> tuple[bytes, int] | None:
    with needs_extra("onnx", "writing ONNX"):
        from delegate.formats.onnx.writing import support, writer

    (legal,), problems = support.LEGALIZER.legalized([graph])
    if problems:
        return None
    files = writer.write(model_of(legal))
    return files.content, files.operators


def _figures(compilation: Compilation) -> object:
    sizes = compilation.sram_bytes, compilation.flash_bytes, compilation.dram_bytes
    return (*sizes, compilation.arena_bytes), [
        (verdict.accepted, verdict.cost) for verdict in compilation.verdicts
    ]


def declared_checks(info: DeviceInfo) -> dict[str, Check]:
    """By name, the checks of the optional methods that a device says it has."""
    checks: dict[str, Check] = {}
    if info.compiler:
        checks["compile"] = compiling
    if info.host_runtime:
        checks["host_operations"] = host_verdicts
    return checks
