"""Gathers what there is to say of a fit: its failures, its notes, and what it changed."""

from collections.abc import Iterator
from dataclasses import replace

from delegate.exporting.flatten import EDGE
from delegate.exporting.rules.types import REQUANTIZED
from delegate.fitting.blank import why_blank
from delegate.fitting.report import Fitted, NodeNote
from delegate.fitting.search import Candidate, Search
from delegate.fitting.standing import Standing, size_of, standing_of
from delegate.ir.tensors import format_shape
from delegate.planner import workload
from delegate.planner.loops import run_counts
from delegate.quantize.quantizer import INTEGERS, is_real
from delegate.reports.explain.causes import real_reasons
from delegate.session.interface import TensorInfo
from delegate.session.planning import Planning
from delegate.text import counted, listed, quoted


def findings(search: Search, chosen: Candidate, source: Planning, *, requires_full: bool) -> Fitted:
    """`source` is the planning of the model as it was given."""
    judge, verdict, file = search.judge, chosen.verdict, chosen.verdict.file
    before, _ = standing_of(source, source.schedules(), size_of(judge.source.model))
    after, plan = standing_of(file.planning, file.schedules, len(file.content))
    precisions = _precisions(chosen)
    precision = next(iter(precisions))
    failures = (
        *_data_failures(search, chosen.tuned.recipe.precision if chosen.tuned else "float32"),
        *_accuracy_failures(search, chosen),
        *_placement_failures(after, requires_full),
    )
    worst, measured = verdict.worst_part, verdict.with_outliers or verdict.on_usual
    inputs, outputs = file.planning.interface()
    return Fitted(
        device=plan.device,
        precision=precision,
        precisions=precisions,
        passed=not failures,
        before=replace(before, top1=judge.top1.baseline if judge.top1 else None),
        after=replace(after, top1=verdict.top1),
        samples=measured.samples if measured else 0,
        sqnr=worst.sqnr if worst else None,
        held_out_sqnr=verdict.on_held_out.noise.sqnr if verdict.on_held_out else None,
        worst_part=worst.name if worst else None,
        worst_samples=measured.worst_samples if measured else None,
        agreement=measured.agreement if measured else None,
        inputs=tuple(map(_described, inputs)),
        outputs=tuple(map(_described, outputs)),
        refinements=chosen.tuned.steps if chosen.tuned else (),
        changes=tuple(_changes(search, chosen)),
        on_cpu=tuple(
            NodeNote(node.originals, f"{node.op}: {real_reasons(node.reasons)[0].message}")
            for node in plan.nodes
            if node.placement in workload.OFF_DEVICE
        ),
        notes=tuple(_notes(search, chosen)),
        failures=failures,
        plan=plan,
        content=file.content,
    )


def _precisions(chosen: Candidate) -> dict[str, int]:
    """How many of the file's nodes compute in each precision, the commonest first."""
    counts = chosen.verdict.file.activation_types()
    wanted = chosen.tuned.recipe.precision if chosen.tuned else None
    if wanted and wanted not in INTEGERS:  # these are named after their weights
        return {wanted: counts.total()}
    return dict(counts.most_common()) or {wanted or "its own types": 0}


def _data_failures(search: Search, precision: str) -> Iterator[str]:
    samples, top1 = search.judge.samples, search.judge.top1
    if samples and (why := why_blank(samples, precision)):
        yield (
            f"The calibration data cannot stand for real inputs: {why}."
            " Give 50 or more typical samples."
        )
    if top1 and top1.near_chance:
        yield top1.near_chance


def _accuracy_failures(search: Search, chosen: Candidate) -> Iterator[str]:
    if shortfall := chosen.verdict.shortfall():
        sentences = [shortfall, *search.causes(chosen)]
        if chosen.tuned and not search.judge.budget.is_set:
            sentences.append("With --min-sqnr, fit raises the precision of such nodes.")
        yield " ".join(sentences)
    elif shortfall := chosen.verdict.outlier_shortfall():
        yield shortfall


def _placement_failures(after: Standing, requires_full: bool) -> Iterator[str]:
    if after.cpu_nodes and not after.partitions:
        yield "The device takes none of the nodes."
    elif after.cpu_nodes and requires_full:
        yield "Some nodes stay on the CPU, which --require-full forbids."


def _notes(search: Search, chosen: Candidate) -> Iterator[str]:
    fittable, samples, file = search.fittable, search.judge.samples, chosen.verdict.file
    if fittable.is_quantized:
        yield "The model is quantized already, and keeps its ranges."
    if not samples and not search.judge.top1:
        yield "Accuracy was not measured. That needs samples, from --calibration."
    if samples and samples.outliers:
        names = listed([sample.facts.name for sample in samples.outliers], "and")
        count = counted(len(samples.outliers), "sample")
        yield f"Calibration left out {count} with values far above the others': {names}."
    if any(loop.trips is None for loop in run_counts(file.schedules, 0)[1]):
        yield "The data decides how often a loop runs, so its work is counted only once."
    if moved := fittable.conversion.moved:
        yield f"The channels are now last in {listed(map(quoted, moved), 'and')}."
    elif any(step.inserted == EDGE and step.op == "TRANSPOSE" for _, step in fittable.network):
        yield "--channels-last saves the transposes at the inputs and outputs."


def _changes(search: Search, chosen: Candidate) -> Iterator[NodeNote]:
    def note(nodes: frozenset[int], text: str) -> NodeNote:
        return NodeNote(tuple(search.fittable.conversion.originals(sorted(nodes))), text)

    if tuned := chosen.tuned:
        recipe = tuned.recipe
        for nodes, step in tuned.network:
            key, precision = step.outputs[0].key, recipe.precision_of(step)
            if precision != recipe.precision and not any(map(is_real, step.reads)):
                continue
            if key in recipe.raised:
                text = f"raised to {precision}"
            elif precision == recipe.precision:
                text = f"now in {precision}"
            else:
                text = f"left in {precision}"
            if key in recipe.per_tensor:
                text += ", with one scale for its weights"
            yield note(nodes, text)
    for nodes, step in search.fittable.network:
        if step.inserted == REQUANTIZED:
            yield note(nodes, "given the scale that its op needs")
    for node in chosen.verdict.file.rewrites.nodes:
        if names := [name for name in node.lowering or () if name != "signedness"]:
            yield NodeNote(node.originals, f"rewritten by {' + '.join(names)}")


def _described(info: TensorInfo) -> str:
    scale = f", {info.quantization}" if info.quantization else ""
    return f"{quoted(info.name)}: {info.dtype}{format_shape(info.shape)}{scale}"
