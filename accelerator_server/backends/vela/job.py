"""Compiles one file with Vela, and finds the operator at fault if that fails."""

import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accelerator_server.backends.vela.arena import arena_bytes
from accelerator_server.backends.vela.names import PlainNames
from accelerator_server.backends.vela.outputs import VelaOutput, read_output
from accelerator_server.backends.vela.process import VelaFailedError, run_vela
from delegate.device.protocol import Compilation, Cost, Reason, Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.formats.tflite.editing import (
    indices,
    operators_of,
    with_first_operators,
    with_one_graph,
)
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import Table
from delegate.runtime.budget import Abandoned

CONFIG_FILE = "./vela.ini"

_REPORTS = ("--enable-debug-db", "--verbose-performance")
_FREE = Cost(compute_cycles=0)
"""For an operator that Vela has optimized away, or merged into another."""


@dataclass(frozen=True, kw_only=True)
class CompileJob:
    arguments: Sequence[str]
    config: str
    """The text of CONFIG_FILE, if the arguments name that."""
    timeout_seconds: float
    abandoned: Abandoned

    def compile(self, content: bytes) -> Compilation:
        names = PlainNames(content)
        try:
            whole = self.run(names.content)
            verdicts = self._verdicts(names.content, whole)
        except VelaFailedError as failure:
            at_fault = self._first_failing(names.content)
            raise DeviceError(ResultCode.OP_FAILED, str(failure), operations=at_fault) from None
        return Compilation(
            verdicts=_adding_up_to(whole.cycles, verdicts),
            content=names.restored(whole.content),
            file_bytes=len(whole.content),
            sram_bytes=whole.sram_bytes,
            flash_bytes=whole.flash_bytes,
            dram_bytes=whole.dram_bytes,
            arena_bytes=arena_bytes(whole.content),
            arguments=tuple(self.arguments),
            config=self.config,
        )

    def run(self, content: bytes) -> VelaOutput:
        with tempfile.TemporaryDirectory(prefix="vela-") as name:
            folder = Path(name)
            (folder / "model.tflite").write_bytes(content)
            (folder / CONFIG_FILE).write_text(self.config, "utf-8")
            arguments = ["model.tflite", "--output-dir", "output", *_REPORTS, *self.arguments]
            log = run_vela(arguments, folder, self.timeout_seconds, self.abandoned)
            return read_output(folder / "output", log)

    def _verdicts(self, content: bytes, whole: VelaOutput) -> list[Verdict]:
        """Vela's tables cover only the last graph, so each other one is also compiled alone."""
        graphs = unpack(content).subgraphs
        verdicts: list[Verdict] = []
        for index, graph in enumerate(graphs):
            if not graph.operators:
                continue
            if index == len(graphs) - 1:
                output, first = whole, len(verdicts)
            else:
                output, first = self.run(with_one_graph(content, index)), 0
            for number, operator in enumerate(graph.operators, first):
                reasons = [_reason(whole, graph, operator)] if number in output.on_host else []
                verdicts.append(Verdict(reasons, cost=output.costs.get(number, _FREE)))
        return verdicts

    def _first_failing(self, content: bytes) -> list[int]:
        """The operator that ends the shortest start of the file that fails, if there is one."""
        count = len(operators_of(unpack(content)))
        # The usual allocator can take minutes over the many tensors that a cut leaves live.
        quick = replace(self, arguments=(*self.arguments, "--tensor-allocator=Greedy"))

        def fails(kept: int) -> bool:
            try:
                quick.run(with_first_operators(content, kept))
            except VelaFailedError:
                return True
            return False

        shortest = bisect_left(range(count + 1), True, key=fails)
        return [shortest - 1] if 0 < shortest <= count else []


def _reason(output: VelaOutput, graph: Table, operator: Table) -> Reason:
    names = (graph.tensors[index].name for index in indices(operator.outputs))
    # Vela splits off a fused activation, and names the tensor before it so.
    said = (output.reasons.get(name) or output.reasons.get(name + b"_act") for name in names)
    if reason := next(filter(None, said), None):
        return Reason("compiler", f"Vela leaves it to the CPU: {reason}")
    return Reason("compiler", "Vela leaves it to the CPU")


def _adding_up_to(total: int, verdicts: list[Verdict]) -> list[Verdict]:
    """A graph that is compiled alone may take a little more or less than it does in its file.

    The costliest operator gets the difference.
    """
    costs = [verdict.cost or _FREE for verdict in verdicts]
    if difference := total - sum(cost.cycles for cost in costs):
        costliest = max(range(len(costs)), key=lambda position: costs[position].cycles)
        cycles = max(costs[costliest].cycles + difference, 0)
        cost = replace(costs[costliest], compute_cycles=cycles, memory_cycles=0)
        verdicts[costliest] = replace(verdicts[costliest], cost=cost)
    return verdicts
