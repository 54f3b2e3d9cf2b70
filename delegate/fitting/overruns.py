"""Says how near a file came to its budgets, what holds it back, and which chip would serve."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

from delegate.device.protocol import DeviceInfo
from delegate.fitting.board import BoardBudget, BoardUse, NotCompiledError, OptionChooser
from delegate.fitting.summary import PlacedModel
from delegate.fitting.written import WrittenFile
from delegate.graph.graph import Model, OriginalNode, SramChoice
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import CompiledModel
from delegate.reports.estimating.sweep import matching_names
from delegate.session.delegate import Delegate, target_of
from delegate.session.link import connect
from delegate.text import listed, size

_MOST_NAMED = 3
_AT_THE_PEAK = 0.95
_FLASH_BY_CHIP = 1.1
"""No chip of a family stores the same weights in this much less flash than another."""


def overrun_sentences(
    file: WrittenFile, taken: BoardUse, budget: BoardBudget, info: DeviceInfo, *, is_sound: bool
) -> Iterator[str]:
    """`is_sound` says that the file is accurate enough to pass."""
    compiled = file.placed.compiled
    assert compiled
    which = "the nearest file that is accurate enough" if is_sound else "the file"
    yield f"The budget cannot be met: {which} takes {'; '.join(budget.overruns(taken))}."
    costs = {
        i: verdict.cost for i, verdict in enumerate(taken.compilation.verdicts) if verdict.cost
    }
    if budget.sram_load(taken) > 1 and (needs := {i: c.sram_bytes for i, c in costs.items()}):
        peak = max(needs.values())
        holders = {i: need for i, need in needs.items() if need > _AT_THE_PEAK * peak}
        if nodes := _by_original(compiled, holders).most_common(_MOST_NAMED):
            yield f"The peak of {size(peak)} is at {listed([str(n) for n, _ in nodes], 'and')}."
    if budget.flash_load(taken) > 1:
        yield from _largest("The most weights are in", compiled, _constant_bytes(compiled))
    if budget.time_load(taken) > 1:
        cycles = {node_id: round(cost.cycles) for node_id, cost in costs.items()}
        cycles |= {node.id: node.estimated_cycles for node in file.placed.estimate.host_nodes}
        yield from _largest("The most time goes to", compiled, cycles)
    if not info.timing:  # it is no chip of a family
        return
    if budget.flash_load(taken) > _FLASH_BY_CHIP:
        yield "No chip of its family would serve, as each needs about as much flash."
    else:
        yield _smallest_chip(file.model, budget, info)


def _by_original(compiled: CompiledModel, amounts: Mapping[int, int]) -> Counter[OriginalNode]:
    """Each of the file's nodes counts for the first of the original model's that it stands for."""
    totals: Counter[OriginalNode] = Counter()
    for node_id, amount in amounts.items():
        node = compiled.nodes[node_id]
        original, *_ = node.originals or [OriginalNode(node.id, node.op, node.name)]
        totals[original] += amount
    return +totals


def _largest(opening: str, compiled: CompiledModel, amounts: Mapping[int, int]) -> Iterator[str]:
    totals = _by_original(compiled, amounts)
    shares = [f"{node} ({n / totals.total():.0%})" for node, n in totals.most_common(_MOST_NAMED)]
    if shares:
        yield f"{opening} {listed(shares, 'and')}."


def _constant_bytes(compiled: CompiledModel) -> dict[int, int]:
    """A constant counts for its first reader."""
    sizes: Counter[int] = Counter()
    for graph in compiled.file.model.graphs:
        readers = {i: node.id for node in reversed(graph.nodes) for i in node.operation.reads}
        for index, node_id in readers.items():
            if (data := graph.tensors[index].data) is not None:
                sizes[node_id] += data.nbytes
    return sizes


def _smallest_chip(model: Model, budget: BoardBudget, info: DeviceInfo) -> str:
    """Of the built-in ones that have the same compiler, as `estimate` would choose."""
    with ExitStack() as stack:
        server = connect(None, stack)
        timings = {d.name: d.timing for d in server.devices if d.compiler == info.compiler}
        family = [(name, timings.get(name)) for name in matching_names("*", server.devices)]
        by_size = sorted((t.macs_per_cycle, t.clock_hz, name) for name, t in family if t)
        for *_, name in by_size:
            with Delegate(server.address, device_name=name) as chip:
                taken = _footprint_on(chip, model, budget)
            if taken and budget.load(taken) <= 1:
                where = ", with its tensors in DRAM" if taken.compilation.sram_is_cache else ""
                return f"{name} is the smallest chip that would serve{where}."
    return "No built-in chip would serve."


def _footprint_on(chip: Delegate, model: Model, budget: BoardBudget) -> BoardUse | None:
    def placed_with(choice: SramChoice) -> PlacedModel:
        return PlacedModel(Planning(replace(model, compile_options=choice), target_of(chip)))

    try:
        return OptionChooser(budget.sram).footprint(placed_with)
    except NotCompiledError:
        return None
