"""Gathers what there is to say of a fit: its failures, its notes, and what it changed."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from delegate.errors import DeviceError
from delegate.fitting.blame import causes
from delegate.fitting.blank import why_blank
from delegate.fitting.board import BoardUse
from delegate.fitting.candidates import Candidate
from delegate.fitting.confirmation import Confirmation
from delegate.fitting.overruns import overrun_sentences
from delegate.fitting.report import ErrorShare, Fitted, NodeNote, OnDevice
from delegate.fitting.search import FitSearch
from delegate.fitting.summary import PlacedModel, PlanSummary
from delegate.fitting.widening import remaining_noises
from delegate.fitting.written import WrittenFile
from delegate.graph.graph import OriginalNode, SramChoice, Step
from delegate.ir.insertion import Purpose
from delegate.ir.tensors import format_shape
from delegate.ops.layers import Weighted
from delegate.ops.rearranging import Transpose
from delegate.planner import workload
from delegate.planner.interface import TensorInfo
from delegate.planner.loops import run_counts
from delegate.planner.planning import Planning
from delegate.planner.toolchain.host import FOR_THE_HOST
from delegate.reports.explaining.causes import real_reasons
from delegate.reports.toolchain_findings import host_sentences
from delegate.rules.quantization.quantizer import Recipe
from delegate.rules.quantization.schemes import INTEGERS, is_float32
from delegate.text import counted, listed, quoted

_MOST_ERROR_SOURCES = 8
_LEAST_ERROR_SHARE = 0.01
_HALF_A_BYTE = 64


def findings(
    search: FitSearch, chosen: Candidate, source: Planning, *, requires_full: bool
) -> Fitted:
    """`source` is the planning of the model as it was given."""
    criteria, assessment, file = search.criteria, chosen.assessment, chosen.assessment.file
    before = PlacedModel(source).summary(criteria.source.model.file_size)
    after, plan = file.placed.summary(len(file.content)), file.placed.plan
    compiler = search.corrections.real.info.compiler if file.placed.is_compiled else None
    precisions = _precisions(chosen)
    precision = next(iter(precisions))
    taken = BoardUse.of(file.placed, file.choice)
    failures = (
        *_data_failures(search, chosen.tuned.recipe.precision if chosen.tuned else "float32"),
        *_accuracy_failures(search, chosen),
        *_toolchain_failures(search, file.placed),
        *_board_failures(search, chosen, taken),
        *_placement_failures(after, requires_full),
    )
    worst, measured = assessment.worst_part, assessment.with_outliers or assessment.on_usual
    inputs, outputs = file.planning.interface()
    errors = list(_error_shares(search, chosen))
    by_node: dict[OriginalNode, float] = {}
    for each in errors:
        by_node[each.nodes[0]] = by_node.get(each.nodes[0], 0) + each.share
    return Fitted(
        device=plan.device,
        file_format=search.fittable.file_format,
        compiler=compiler,
        precision=precision,
        precisions=precisions,
        passed=not failures,
        before=replace(before, top1=criteria.top1.baseline if criteria.top1 else None),
        after=replace(after, top1=assessment.top1),
        samples=measured.samples if measured else 0,
        sqnr=worst.sqnr if worst else None,
        held_out_sqnr=assessment.on_held_out.noise.sqnr if assessment.on_held_out else None,
        worst_part=worst.name if worst else None,
        worst_samples=measured.worst_samples if measured else None,
        on_device=_on_device(chosen),
        agreement=measured.agreement if measured else None,
        error_sources=tuple(
            each for each in errors[:_MOST_ERROR_SOURCES] if each.share >= _LEAST_ERROR_SHARE
        ),
        narrow_cycles=_narrow_cycles(search, chosen),
        flash_bytes=taken.flash_bytes if taken else None,
        sram_bytes=(taken.sram_bytes or None) if taken else None,
        seconds=taken.seconds if taken else None,
        budget=search.board,
        candidates=chosen.measured,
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
        _graph=file.converted.graphs[0],
        _errors=by_node,
    )


def _error_shares(search: FitSearch, chosen: Candidate) -> Iterator[ErrorShare]:
    if not (chosen.tuned and chosen.basis):
        return
    noises: Counter[tuple[frozenset[int], str]] = Counter()
    for source, noise in remaining_noises(chosen.tuned, chosen.basis.noises):
        if source.needs_float:
            noise *= max(_noise_factor(chosen, step_id) for step_id in source.steps)
        noises[source.origins, source.kind] += noise  # type: ignore[assignment]
    total = noises.total()
    for (origins, kind), noise in noises.most_common():
        if origins and total:
            nodes = tuple(search.fittable.conversion.originals(sorted(origins)))
            yield ErrorShare(nodes, kind, noise / total)


def _noise_factor(chosen: Candidate, layer: Hashable) -> float:
    rounded = chosen.tuned.recipe.layers.get(layer) if chosen.tuned else None
    return rounded.coarseness**2 if rounded else 1


def _narrow_cycles(search: FitSearch, chosen: Candidate) -> int | None:
    if not (chosen.tuned and chosen.basis):
        return None
    recipe, plain = chosen.tuned.recipe, chosen.basis.tuned.recipe
    if recipe.has_the_precisions_of(plain):
        return None
    narrow = replace(plain, layers=recipe.layers, other_weights=recipe.other_weights)
    return search.cycles(chosen.basis, narrow, chosen.assessment.file.choice) or None


def _precisions(chosen: Candidate) -> dict[str, int]:
    """How many of the file's nodes compute in each precision, the commonest first."""
    counts = chosen.assessment.file.activation_types()
    wanted = chosen.tuned.recipe.precision if chosen.tuned else None
    if wanted and wanted not in INTEGERS:  # these are named after their weights
        return {wanted: counts.total()}
    return dict(counts.most_common()) or {wanted or "its own types": 0}


def _data_failures(search: FitSearch, precision: str) -> Iterator[str]:
    samples, top1 = search.criteria.samples, search.criteria.top1
    if samples and (why := why_blank(samples, precision)):
        yield (
            f"The calibration data cannot stand for real inputs: {why}."
            " Give samples in which every input varies as it does in use."
        )
    if top1 and top1.near_chance:
        yield top1.near_chance


def _accuracy_failures(search: FitSearch, chosen: Candidate) -> Iterator[str]:
    if shortfall := chosen.assessment.shortfall():
        sentences = [
            shortfall,
            *causes(chosen, search.criteria.held_out, search.fittable.conversion),
        ]
        if chosen.tuned and not search.criteria.budget.is_set:
            if search.precisions.default:
                sentences.append("Without --precision, fit raises the precision of such nodes.")
            else:
                sentences.append("With --min-sqnr, fit may leave such nodes in float on the CPU.")
        yield " ".join(sentences)
    elif shortfall := chosen.assessment.outlier_shortfall():
        yield shortfall
    elif shortfall := chosen.assessment.device_shortfall():
        yield f"{shortfall} `delegate compare` names the node, and --set can change its type."


def _on_device(chosen: Candidate) -> OnDevice | None:
    confirmation = chosen.assessment.confirmation
    if not isinstance(confirmation, Confirmation):
        return None
    return OnDevice(confirmation.samples, confirmation.on_device.sqnr, confirmation.simulated.sqnr)


def _toolchain_failures(search: FitSearch, placed: PlacedModel) -> Iterator[str]:
    info = search.corrections.real.info
    if placed.failure:
        yield f"The file does not compile, and no rewrite mends it: {placed.failure.message}."
        return
    refusals = []
    for node_id, reason in placed.unrunnable().items():
        node = placed.plan.nodes[node_id]
        refusals.append((node.originals or [OriginalNode(node.id, node.op, node.name)], reason))
    for sentence in host_sentences(info.host_runtime, refusals):
        yield f"{sentence}. Take that out of the model, and do it in your own code."


def _board_failures(search: FitSearch, chosen: Candidate, taken: BoardUse | None) -> Iterator[str]:
    budget, assessment = search.board, chosen.assessment
    if taken and budget.load(taken) > 1:
        is_sound = chosen.basis is not None and assessment.shortfall() is None
        info = search.corrections.real.info
        yield " ".join(overrun_sentences(assessment.file, taken, budget, info, is_sound=is_sound))
    elif budget.is_set and not (taken or assessment.file.placed.failure):
        yield "The budget cannot be checked, as the compiler gets none of the file."


def _placement_failures(after: PlanSummary, requires_full: bool) -> Iterator[str]:
    if after.cpu_nodes and not after.partitions:
        yield "The device takes none of the nodes."
    elif after.cpu_nodes and requires_full:
        yield "Some nodes stay on the CPU, which --require-full forbids."


def _notes(search: FitSearch, chosen: Candidate) -> Iterator[str]:
    fittable, samples, file = search.fittable, search.criteria.samples, chosen.assessment.file
    yield from fittable.notes
    if fittable.is_quantized:
        yield "The model is quantized already, and keeps its ranges."
    if not samples and not search.criteria.top1:
        yield "Accuracy was not measured. That needs samples, from --calibration."
    if not samples and (on_device := _on_device(chosen)):
        yield f"{on_device} Those were random."
    if file.runs_in_float16 and "float32" in file.activation_types():
        yield "The device computes float32 in half precision."
    if fittable.is_quantized and fittable.conversion.scheme.adds_in_pairs and _has_full_bytes(file):
        yield (
            "On x86 without VNNI, ONNX Runtime's own 8-bit kernels may saturate on these weights,"
            " unless the session's option session.x64quantprecision is 1."
        )
    if fixed := _fixed_inputs(search, file):
        yield f"The file has one shape for {listed(fixed, 'and')}. --shape chooses another."
    if chosen.tuned and (named := search.precisions.wide) not in (None, chosen.tuned.recipe.wide):
        yield f"The device takes more in {chosen.tuned.recipe.wide}, which stands for {named}."
    if isinstance(error := chosen.assessment.confirmation, DeviceError):
        yield f"The device has not confirmed the accuracy: {error.message}."
    if chosen.bits_cut:
        yield f"For the budgets, the weights have lost {chosen.bits_cut:.1f} bits on average."
    if file.choice != SramChoice():
        yield "The file records the compiler's options for its SRAM, which `delegate compile` uses."
    if chosen.basis and chosen.basis.joins:
        yield "--split-outputs gives each part of an output in integers, with nothing to join."
    if samples and samples.outliers:
        names = listed([sample.facts.name for sample in samples.outliers], "and")
        count = counted(len(samples.outliers), "sample")
        yield f"Calibration left out {count} with values far above the others': {names}."
    if any(loop.trips is None for loop in run_counts(file.placed.forecast, 0)[1]):
        yield "The data decides how often a loop runs, so its work is counted only once."
    if moved := fittable.conversion.moved:
        yield f"The channels are now last in {listed(map(quoted, moved), 'and')}."
    elif fittable.file_format == "tflite" and any(map(_transposes_an_edge, fittable.graph.steps)):
        yield "--channels-last saves the transposes at the inputs and outputs."


def _has_full_bytes(file: WrittenFile) -> bool:
    """Whether some layer multiplies bytes by int8 weights of which two can pass 16 bits."""
    layers = (step for step in file.graph.steps if isinstance(step.definition, Weighted))
    return any(
        x.dtype.itemsize == 1
        and weights.dtype == np.int8
        and weights.data is not None
        and np.abs(weights.data, dtype=np.int16).max(initial=0) > _HALF_A_BYTE
        for x, weights, *_ in (layer.reads for layer in layers)
    )


def _fixed_inputs(search: FitSearch, file: WrittenFile) -> list[str]:
    """The names of the inputs that have open dims in the source, and none in the file."""

    def is_open(info: TensorInfo) -> bool:
        return any(isinstance(dim, str) for dim in info.shape)

    source, own = search.criteria.source.reference.inputs, file.planning.interface()[0]
    pairs = zip(source, own, strict=False)
    return [quoted(new.name) for old, new in pairs if is_open(old) and not is_open(new)]


def _transposes_an_edge(step: Step) -> bool:
    return isinstance(step.definition, Transpose) and step.is_inserted_for(Purpose.EDGE_LAYOUT)


def _changes(search: FitSearch, chosen: Candidate) -> Iterator[NodeNote]:
    def note(nodes: frozenset[int], text: str) -> NodeNote:
        return NodeNote(tuple(search.fittable.conversion.originals(sorted(nodes))), text)

    if tuned := chosen.tuned:
        recipe = tuned.recipe
        # A node that became several steps is listed with its widest.
        listed_nodes: set[int] = set()
        for step in sorted(
            tuned.graph.steps, key=lambda s: recipe.precision_of(s) == recipe.precision
        ):
            precision = recipe.precision_of(step)
            if precision != recipe.precision and not any(map(is_float32, step.reads)):
                continue
            if chosen.basis and step.id in chosen.basis.joins:
                text = "left in float32, as the output's parts differ in range"
            elif chosen.basis and step.id in chosen.basis.fixed:
                text = f"set to {precision}"
            elif step.id in recipe.raised:
                text = f"raised to {precision}"
            elif precision == recipe.precision:
                text = f"now in {precision}"
            else:
                text = f"left in {precision}"
            if weights := _other_weights(recipe, step):
                text += weights
            elif step.id in recipe.layers and recipe.layers[step.id].coarseness > 1:
                text += ", with fewer levels for its weights"
            if step.id in recipe.residuals:
                text += ", with a second layer for what rounding took off its weights"
            if step.id in recipe.per_tensor:
                text += ", with one scale for its weights"
            if precision != recipe.precision:
                listed_nodes |= step.origins
                yield note(step.origins, text)
            elif unlisted := step.origins - listed_nodes:
                yield note(unlisted, text)
    for step in search.fittable.graph.steps:
        if step.is_inserted_for(Purpose.KERNEL_QUANTIZATION):
            yield note(step.origins, "given the scale that its op needs")
    for node in chosen.assessment.file.rewrites.nodes:
        if names := [name for name in node.lowering or () if name != "signedness"]:
            is_for_the_host = names == [FOR_THE_HOST]
            how = "for the host" if is_for_the_host else f"by {' + '.join(names)}"
            yield NodeNote(node.originals, f"rewritten {how}")


def _other_weights(recipe: Recipe, layer: Step) -> str:
    """Says their type if the user chose one, or if it is not the usual one."""
    is_layer = isinstance(layer.definition, Weighted) and recipe.precision_of(layer) in INTEGERS
    if not is_layer:
        return ""
    usual = replace(recipe, other_weights={}).weight_type_of(layer)
    own = recipe.weight_type_of(layer)
    return f", with {own} weights" if recipe.weights or own != usual else ""


def _described(info: TensorInfo) -> str:
    scale = f", {info.quantization}" if info.quantization else ""
    return f"{quoted(info.name)}: {info.dtype}{format_shape(info.shape)}{scale}"
