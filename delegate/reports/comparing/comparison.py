"""Runs a model on a device and on a reference, and finds the first node whose numbers change.

A sweep keeps the device's plan, and computes its partitions in this process under `reference`,
`single` and `double` rounding, and in float16. Each row has how many nodes change, the first of
them, the first divergence, the outputs' errors and top-1 agreement. The rows do not affect the exit
status.

Its limits:

- LiteRT and ONNX Runtime show only the graph that a run enters. Nodes in subgraphs are compared
  with the CPU path, and their caller's outputs with the runtime if the plan is exact. The CPU path
  also gives LiteRT the values of variable tensors, and stands in for custom ops other than
  detection post-processing.
- LiteRT gives the largest float where an op's result is infinite. That counts as infinity.
- `error` and `own_error` cover a subgraph's first 100 calls in each run, and `own_error_in_run`
  all.
- Memory holds a few copies of every tensor of one run, however many inputs there are.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from delegate.data.dataset import Data, Dataset, Preparation, Scaling, image_reader
from delegate.data.fidelity import ReferenceModel
from delegate.data.run_inputs import file_entries
from delegate.errors import ConfigError, InputError
from delegate.graph.graph import Graph
from delegate.graph.host.base import callees_of
from delegate.graph.host.custom import CustomOps
from delegate.ir.numerics import REFERENCE, Numerics
from delegate.planner.interface import ShapesByName, arrays_by_tensor
from delegate.reports.comparing.capturing import CapturingDevice
from delegate.reports.comparing.differences import (
    REFERENCES,
    Against,
    ComparedNode,
    ComparedOutput,
    Comparison,
    SweptArithmetic,
    Tolerance,
)
from delegate.reports.comparing.reference import CALLS_KEPT, Reference
from delegate.reports.comparing.runs import (
    name_of_runs,
    runs_on_arrays,
    runs_on_files,
    runs_on_samples,
)
from delegate.reports.comparing.subject import Subject
from delegate.reports.comparing.tolerances import exceeds, tolerance
from delegate.reports.comparing.tracing import Launch, in_process
from delegate.reports.wiring import wiring
from delegate.session.delegate import Delegate, link_of, target_of
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel
from delegate.session.samples import random_inputs
from delegate.text import printable, quoted

_SWEPT = {
    "reference": REFERENCE,
    "single": Numerics("single"),
    "double": Numerics("double"),
    "float16": Numerics(half=True),
}


def compare(
    model: ModelLike,
    device: Delegate | None,
    inputs: Any = None,
    *,
    data: Data | None = None,
    sample: Sequence[int] = (),
    mean: Scaling = None,
    std: Scaling = None,
    seed: int = 0,
    against: Against = "cpu",
    tolerance: float | None = None,
    sweep: bool = False,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    custom_ops: CustomOps | None = None,
    progress: bool = False,
) -> Comparison:
    """Each node's error on the device. A device failure is raised: nothing falls back.

    Args:
        model: What `load` takes or returns.
        device: None compares the CPU path itself.
        inputs: A mapping or an array for one run, or else an iterable with what `Session.run`
            takes for each run. State is kept between them. It may also name .npy, .npz or image
            files, or folders of them, each as `[NAME=]PATH`. By default, one random input.
        data: A data set as for `evaluate`, in place of `inputs`.
        sample: The numbers of the samples of `data` to use. By default, all.
        mean: With `std`, an image's pixels become (pixel - mean) / std.
        std: One value, or one for each channel.
        seed: For the random input.
        against: "cpu", "litert" or "onnxruntime".
        tolerance: The own error allowed to every node, as a share of the reference's peak. For
            integers, 1 or more counts steps. By default it follows from each node's plan.
        sweep: Also computes the plan here, under each rounding rule and in float16.
        progress: Shows a progress bar on stderr.
    """
    if (data is not None and inputs is not None) or (sample and data is None):
        raise ConfigError("give --input or --data, and --sample only with --data")
    images = image_reader(mean, std)
    parsed = parse(model, custom_ops=custom_ops, signature=signature, input_shapes=input_shapes)
    with closing(Comparer(parsed, device, against, tolerance, sweep)) as comparer:
        entries = file_entries(inputs)
        if data is not None:
            dataset = Dataset(data, comparer.inputs, Preparation(images))
            runs = runs_on_samples(dataset, set(sample), progress)
        elif entries:
            runs = runs_on_files(entries, comparer.inputs, images, progress)
        elif inputs is None:
            runs = runs_on_arrays(random_inputs(comparer.planning, seed))
        else:
            runs = runs_on_arrays(inputs)
        if not entries:  # which files are images shows only as they are read
            images.check_used()
        for name, arrays in runs:
            try:
                comparer.run(arrays, name)
            except InputError as error:
                if name is None:
                    raise
                raise InputError(f"{printable(name)}: {error}") from None
        return comparer.result(name_of_runs(inputs, data, sample, seed))


class Comparer:
    """Takes inputs one at a time, so that memory does not grow with their number."""

    def __init__(
        self,
        parsed: ParsedModel,
        device: Delegate | None,
        against: Against,
        allowed: float | None,
        sweep: bool,
    ) -> None:
        _check(device, against, allowed, sweep)
        self._against = against
        self._allowed = allowed
        self._runs = 0
        self._parsed = parsed
        target = target_of(device)
        target = target.raising() if target else None
        self.planning = planning = parsed.planning(target)
        planning.check_runnable()
        self._tensors = planning.inferences[planning.signature.graph].tensors
        self.inputs = planning.interface()[0]
        self._reference = Reference(planning, against, parsed)
        facts = ReferenceModel(planning, None)
        subject = partial(Subject, planning, target, planning.schedules(), self._reference, facts)
        self._device = CapturingDevice(link_of(device)) if device else None
        if self._device and target:
            numerics = Numerics(target.info.rounding, target.float_precision == "float16")
            stated = target.info.tolerance
            self._main = subject(self._device.launcher, numerics, feeds=True, stated=stated)
        else:
            self._main = subject(partial(_here, REFERENCE), REFERENCE, feeds=True)
        self._swept = {
            name: subject(partial(_here, numerics), numerics, feeds=False)
            for name, numerics in _SWEPT.items()
            if sweep
        }
        self._depths: dict[int, int] = {}
        """By node id, in the order that nodes finish."""
        self._walk(planning.model.graphs[planning.signature.graph], 0)

    def run(self, inputs: Any, name: str | None = None) -> None:
        arrays = arrays_by_tensor(inputs, self.planning.signature, self._tensors)
        arrays = {index: array.copy() for index, array in arrays.items()}  # state may keep them
        wanted = self._reference.run(arrays)
        for subject in (self._main, *self._swept.values()):
            subject.run(name or f"input {self._runs}", arrays, wanted)
        self._runs += 1

    def result(self, data_name: str) -> Comparison:
        if not self._runs:
            raise InputError("there are no inputs to compare on")
        main = self._main
        plan = self.planning.report(self._main.schedules)
        verdicts = self._verdicts(main)
        fused = dict(_fused(main))
        nodes = []
        for node in plan.nodes:
            record = main.records.get(node.id)
            allowed, diverges = verdicts.get(node.id, (None, False))
            compared = ComparedNode(
                id=node.id,
                subgraph=node.subgraph,
                op=node.op,
                name=node.name,
                originals=node.originals,
                module=node.module,
                source=node.source,
                placement=node.placement,
                depth=self._depths.get(node.id, 0),
                error=record.so_far.difference() if record else None,
                own_error=record.fed.difference() if record else None,
                own_error_in_run=record.in_run.difference() if record else None,
                tolerance=allowed,
                diverges=diverges,
                inexact=bool(record and record.is_inexact),
                fused_into=fused.get(node.id),
            )
            nodes.append(compared)
        return Comparison(
            device=plan.device,
            against=self._against,
            inputs=self._runs,
            first_divergence=_first(verdicts),
            top1_agreement=_agreement(main),
            outputs=_outputs(main),
            worst_samples=main.meter.result().worst_samples if self._runs > 1 else None,
            nodes=tuple(nodes),
            sweep=tuple(self._swept_row(*named) for named in self._swept.items()),
            notes=tuple(self._notes(has_partitions=bool(plan.partitions), nodes=nodes)),
            plan=plan,
            _wiring=wiring(self.planning, self._parsed),
            _data_name=data_name,
        )

    def close(self) -> None:
        self._main.close()

    def _walk(self, graph: Graph, base: int) -> int:
        """Gives the depth after the graph. One that is called twice counts where it is first."""
        reached: dict[int, int] = {}
        for node in graph.nodes:
            if node.id in self._depths:
                break
            depth = max((reached.get(i, base) for i in node.operation.reads), default=base)
            depth = max([depth, *(self._walk(callee, depth) for callee in callees_of(node))])
            self._depths[node.id] = depth
            reached.update(dict.fromkeys(node.operation.outputs, depth + 1))
        return max(reached.values(), default=base)

    def _verdicts(self, subject: Subject) -> dict[int, tuple[Tolerance, bool]]:
        """For each node that is judged, in the order of execution."""
        verdicts = {}
        for node_id in self._depths:
            if (record := subject.records.get(node_id)) and record.in_run.count:
                allowed = tolerance(record.in_run, record.planned, self._allowed, record.case)
                verdicts[node_id] = (
                    allowed,
                    exceeds(record.in_run, allowed) or exceeds(record.fed, allowed),
                )
        return verdicts

    def _swept_row(self, name: str, subject: Subject) -> SweptArithmetic:
        verdicts = self._verdicts(subject)
        errors = {node_id: subject.records[node_id].in_run.difference() for node_id in verdicts}
        changed = [node_id for node_id, error in errors.items() if error and not error.is_zero]
        return SweptArithmetic(
            arithmetic=name,
            changed_nodes=len(changed),
            first_change=next(iter(changed), None),
            first_divergence=_first(verdicts),
            outputs=_outputs(subject),
            top1_agreement=_agreement(subject),
        )

    def _notes(self, *, has_partitions: bool, nodes: Iterable[ComparedNode]) -> Iterator[str]:
        if not has_partitions and self._against == "cpu":
            yield "no node runs on a device, so the CPU path is compared with itself"
        if self._device and self._device.note:
            yield self._device.note
        if runtime := self._reference.runtime:
            title = REFERENCES[self._against]
            entry = self.planning.signature.graph
            if any(node.tolerance and node.subgraph != entry for node in nodes):
                yield f"{title} hides subgraphs, so their nodes are compared with the CPU path"
            for op in sorted(runtime.lacked):
                yield f"{title} lacks {quoted(op)}, so the CPU path stands in for it"
        if self._main.has_unpaired_calls:
            yield (
                f"a subgraph's calls past the first {CALLS_KEPT} of a run, and those that the"
                " reference did not make, count only towards own_error_in_run"
            )
        if self._main.unfed:
            yield f"some nodes could not be fed the reference's inputs: {self._main.unfed}"


def _check(device: object, against: object, allowed: object, sweep: bool) -> None:
    if against not in list(REFERENCES):
        raise ConfigError(f"against must be one of {', '.join(REFERENCES)}, not {quoted(against)}")
    if allowed is not None and not (isinstance(allowed, int | float) and 0 <= allowed < math.inf):
        raise ConfigError(f"tolerance must be a finite number of 0 or more, not {allowed!r}")
    if sweep and device is None:
        raise ConfigError("a sweep changes the arithmetic of a device's partitions, and needs one")


def _here(numerics: Numerics, stack: ExitStack) -> Launch:
    return in_process(numerics)


def _first(verdicts: Mapping[int, tuple[Tolerance, bool]]) -> int | None:
    return next((node_id for node_id, (_, diverges) in verdicts.items() if diverges), None)


def _fused(subject: Subject) -> Iterator[tuple[int, int]]:
    for schedule in subject.schedules.values():
        for node_id, group in reversed(schedule.assembler.groups.items()):
            members = schedule.assembler.native(group.node).nodes
            yield from ((member, node_id) for member in members if member != node_id)


def _outputs(subject: Subject) -> tuple[ComparedOutput, ...]:
    outputs = []
    noises = subject.meter.result().outputs
    for (name, tally), noise in zip(subject.outputs.items(), noises, strict=True):
        if (error := tally.difference()) is None:
            continue
        if noise.worst.is_whole or error.sqnr_db is None:
            outputs.append(ComparedOutput(name=name, error=error))
        else:
            error = replace(error, sqnr_db=noise.sqnr)
            outputs.append(ComparedOutput(name=name, error=error, worst_part=noise.worst.name))
    return tuple(outputs)


def _agreement(subject: Subject) -> float | None:
    return subject.meter.result().agreement
