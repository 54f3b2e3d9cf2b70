"""Puts the steps of a fit together."""

import math
import os
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from io import BytesIO
from itertools import chain
from typing import Any, Literal

from delegate.builder.network import Network
from delegate.data.classes import best_classes, scored_output
from delegate.data.dataset import (
    Data,
    Dataset,
    Example,
    Preparation,
    Scaling,
    image_reader,
)
from delegate.data.feeds import adapted
from delegate.data.scoring import Noise
from delegate.errors import ConfigError, InputError
from delegate.exporting.flatten import EDGE
from delegate.exporting.rules.types import REQUANTIZED
from delegate.files import PathName
from delegate.fitting.report import Fitted, NodeNote
from delegate.fitting.standing import size_of, standing_of
from delegate.formats import ModelSource, load_model
from delegate.formats.pytorch import as_file
from delegate.formats.tflite.pixel_scaling import metadata_for
from delegate.ir.tensors import Array, format_shape
from delegate.planner import workload
from delegate.planner.plan import Plan
from delegate.planner.target import Target
from delegate.progress import tracked
from delegate.quantize import acceptance, mixed
from delegate.quantize.quantizer import INTEGERS, is_real, quantize
from delegate.quantize.source import Fittable, with_integer_edges
from delegate.quantize.tuning import CpuRunner, HeldOut, Tuned, calibrate, tune
from delegate.reports.explain.causes import real_reasons
from delegate.reports.source import load_uncompiled, target_of
from delegate.session.delegate import Delegate
from delegate.session.interface import ShapesByName, TensorInfo
from delegate.session.planning import Planning
from delegate.text import counted, listed, quoted

_RUINED, _POOR = 5, 15
"""SQNRs in decibels."""
_RUINOUS_DROP = 0.2


def fit(
    model: ModelSource,
    device: Delegate,
    calibration: Data | None = None,
    *,
    io: Literal["device", "float"] = "device",
    channels_last: bool = False,
    data: Data | None = None,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    input_shapes: ShapesByName | None = None,
    mean: Scaling = None,
    std: Scaling = None,
    labels: PathName | None = None,
    truth: PathName | None = None,
    executor: Executor | None = None,
    progress: bool = False,
    example_inputs: Any = None,
) -> Fitted:
    """Quantizes and rewrites a model so that a device takes it. Nothing is written until `save`.

    Args:
        model: A TFLite, ONNX or NNEF model: its path, or the bytes of its file.
        device: The device to fit.
        calibration: Typical inputs. A model that is quantized already needs none.
        io: "float" keeps float32 inputs and outputs. Otherwise they have the device's type.
        channels_last: As for `export`.
        data: Labelled samples, on which top-1 is measured.
        max_drop: The most points of top-1 to lose on `data`.
        min_sqnr: The least SQNR of any output, in decibels.
        input_shapes: Fixes these inputs' shapes.
        mean: With `std`, an image's pixels become (pixel - mean) / std.
        std: One value, or one for each channel.
        labels: A file with the name of each class.
        truth: A table of the files of `data`, and their classes.
        executor: Calibrates on its workers.
        progress: Shows progress bars on stderr.
        example_inputs: For a `torch.nn.Module`, which is exported on them.
    """
    if (target := target_of(device)) is None:
        raise ConfigError("fit needs a device")
    if io not in ("device", "float"):
        raise ConfigError(f'io is "device" or "float", not {io!r}')
    if max_drop is not None and data is None:
        raise ConfigError("a budget for top-1 needs labelled samples; give --data")
    if not all(math.isfinite(limit or 0) for limit in (max_drop, min_sqnr)) or (max_drop or 0) < 0:
        raise ConfigError("a budget must be a number, and a drop 0 or more")
    requires_full = target.options.require_full
    target = replace(target, options=replace(target.options, require_full=False))
    model = as_file(model, example_inputs)
    loaded, preparation = (
        load_uncompiled(model),
        Preparation(image_reader(mean, std), labels, truth),
    )
    planning = Planning(loaded, target, None, input_shapes)
    inputs, outputs = planning.interface()
    samples: Iterator[Example] | None = None
    count = None
    if calibration is not None:
        dataset = Dataset(calibration, inputs, replace(preparation, truth=None))
        dataset.check()
        samples, count = chain([first := next(rest := iter(dataset))], rest), dataset.count
        shapes = {name: x.shape for name, x in first.inputs.items()}
        if planning.per_shape and any(info.shape != shapes[info.name] for info in inputs):
            planning = Planning(loaded, target, None, shapes)
    labelled = None if data is None else _Labelled(data, inputs, outputs, preparation)
    preparation.images.check_used()
    source = Fittable(planning, channels_last=channels_last)
    if scaling := preparation.images.scaling_used(inputs):
        source.conversion.added_metadata = metadata_for(scaling)
    work = _Fit(source, target, labelled, progress)
    if source.is_quantized:
        work.keep(io == "float")
    else:
        work.quantize(
            samples and tracked(samples, "Calibrating", count, progress), io == "float", executor
        )
    if has_budget := max_drop is not None or min_sqnr is not None:
        work.meet(max_drop, min_sqnr)
    return work.report(planning, model, has_budget=has_budget, requires_full=requires_full)


class _Labelled:
    def __init__(
        self,
        data: Data,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        preparation: Preparation,
    ) -> None:
        if (scored := scored_output(outputs)) is None:
            raise InputError(
                "top-1 needs an output with a score for each class, and the model has none"
            )
        self._position, self._classes = scored
        repeatable = data if isinstance(data, str | os.PathLike | Sequence) else list(data)
        self._dataset = Dataset(repeatable, inputs, preparation, self._classes)
        if next(iter(self._dataset)).label is None:
            raise InputError(f"{self._dataset.name} has no labels")
        self._dataset.check()

    def top1(self, model: Network | bytes) -> float:
        session, right = CpuRunner(model).session, deque[int]()

        def feeds() -> Iterator[dict[str, Array]]:
            for example in self._dataset:
                right.append(example.label)
                yield adapted(example.inputs, session.inputs, may_move_channels=True)

        name = session.outputs[self._position].name
        return statistics.fmean(
            best_classes(y[name], self._classes)[0] == right.popleft()
            for y in session.run_many(feeds())
        )


class _Fit:
    def __init__(
        self, source: Fittable, target: Target, labelled: _Labelled | None, progress: bool
    ) -> None:
        self._source, self._target, self._labelled, self._progress = (
            source,
            target,
            labelled,
            progress,
        )
        self._notes, self._failures = list[str](), list[str]()
        self._network = source.network
        self._top1 = labelled.top1(source.network) if labelled else None
        self._tuned: Tuned | None = None
        self._held_out: HeldOut | None = None

    def keep(self, float_io: bool) -> None:
        self._notes.append("The model is quantized already, and keeps its ranges.")
        self._network = self._network if float_io else with_integer_edges(self._network)

    def quantize(
        self, samples: Iterator[Example] | None, float_io: bool, executor: Executor | None
    ) -> None:
        network = self._source.network
        recipe, _ = acceptance.choose(network, self._target, calibrated=True)
        if samples is None and recipe.precision in INTEGERS:
            recipe, answer = acceptance.choose(network, self._target, calibrated=False)
            if answer.share < 0.5:
                raise ConfigError(
                    f"{self._target.info.name} needs the model in integers, and that needs typical"
                    " inputs; give --calibration"
                )
        self._tuned = Tuned(network, replace(recipe, float_io=float_io), (), Noise())
        if samples is not None:
            calibrated = calibrate(network, (example.inputs for example in samples), executor)
            self._held_out = calibrated.held_out
            if recipe.precision in INTEGERS:
                self._tuned = tune(network, self._tuned.recipe, calibrated)
            if calibrated.outliers:
                left = counted(calibrated.outliers, "sample")
                self._notes.append(
                    f"Calibration left out {left} with values far above the others'."
                )
            if calibrated.count < 5:
                self._notes.append(
                    "With fewer than 5 samples, none is held out, so the SQNR flatters."
                )
        self._network = quantize(self._tuned.network, self._tuned.recipe)

    def meet(self, max_drop: float | None, min_sqnr: float | None) -> None:
        tuned, held_out = self._tuned, self._held_out
        if min_sqnr is not None and not held_out:
            raise ConfigError("an SQNR is measured against a float model, on --calibration samples")

        def shortfall(network: Network) -> str | None:
            if (
                min_sqnr is not None
                and held_out
                and (sqnr := held_out.noise(network).sqnr) < min_sqnr
            ):
                return f"the SQNR is {sqnr:.1f} dB, not {min_sqnr:g}"
            if max_drop is not None and self._labelled and self._top1 is not None:
                drop = round(100 * (self._top1 - self._labelled.top1(network)), 9)
                return (
                    f"top-1 drops by {drop:.2f} points, not {max_drop:g}"
                    if drop > max_drop
                    else None
                )
            return None

        if (missed := shortfall(self._network)) is None:
            return
        worst: Sequence[int] = ()
        if tuned and held_out and tuned.recipe.precision in INTEGERS:
            found = mixed.meet(
                tuned, held_out, self._target, lambda n: not shortfall(n), self._progress
            )
            self._tuned, worst = replace(tuned, recipe=found.recipe), found.worst
            self._network = quantize(tuned.network, found.recipe)
            if found.is_met:
                return
        blamed = listed(map(str, self._source.conversion.originals(worst)), "and")
        self._failures.append(
            f"The budget cannot be met: {missed}." + f" Most is lost in {blamed}." * bool(worst)
        )

    def report(
        self, planning: Planning, model: ModelSource, *, has_budget: bool, requires_full: bool
    ) -> Fitted:
        source, tuned = self._source, self._tuned
        content, rewrites = acceptance.rewritten(source.file(self._network), self._target)
        file = BytesIO(content)
        source.conversion.attach(file)
        content = file.getvalue()
        after = Planning(
            load_model(content),
            replace(self._target, options=replace(self._target.options, exclude=frozenset())),
        )
        (before, _), (now, plan) = (
            standing_of(planning, size_of(model)),
            standing_of(after, len(content)),
        )
        sqnr = self._held_out.noise(content).sqnr if self._held_out else None
        top1 = self._labelled.top1(content) if self._labelled else None
        if not has_budget:
            self._judge(sqnr, top1)
        if requires_full and now.cpu_nodes:
            self._failures.append("Some nodes stay on the CPU, which --require-full forbids.")
        if moved := source.conversion.moved:
            self._notes.append(f"The channels are now last in {listed(map(quoted, moved), 'and')}.")
        if not moved and any(s.inserted == EDGE and s.op == "TRANSPOSE" for _, s in source.network):
            self._notes.append("--channels-last saves the transposes at the inputs and outputs.")
        off = (node for node in plan.nodes if node.placement in workload.OFF_DEVICE)
        inputs, outputs = after.interface()
        return Fitted(
            device=plan.device,
            precision=tuned.recipe.precision if tuned else "its own types",
            passed=not self._failures,
            before=replace(before, top1=self._top1),
            after=replace(now, top1=top1),
            sqnr=sqnr,
            inputs=tuple(map(_described, inputs)),
            outputs=tuple(map(_described, outputs)),
            refinements=tuned.steps if tuned else (),
            changes=tuple(self._changes(rewrites)),
            on_cpu=tuple(
                NodeNote(n.originals, f"{n.op}: {real_reasons(n.reasons)[0].message}") for n in off
            ),
            notes=tuple(self._notes),
            failures=tuple(self._failures),
            plan=plan,
            content=content,
            _sources=(model,),
        )

    def _judge(self, sqnr: float | None, top1: float | None) -> None:
        if sqnr is not None and sqnr < _RUINED:
            self._failures.append(
                f"The outputs are ruined: an SQNR of {sqnr:.1f} dB."
                " Check the samples' scaling, or set --min-sqnr."
            )
        elif top1 is not None and self._top1 and top1 < self._top1 * (1 - _RUINOUS_DROP):
            self._failures.append(
                f"The outputs are ruined: top-1 falls from {self._top1:.1%} to {top1:.1%}."
                " Check the calibration samples, or set --max-drop."
            )
        elif sqnr is not None and sqnr < _POOR:
            self._notes.append(
                "The SQNR is low. Check accuracy with `delegate evaluate`, or set --min-sqnr."
            )

    def _changes(self, rewrites: Plan) -> Iterator[NodeNote]:
        originals = self._source.conversion.originals
        for nodes, step in self._tuned.network if self._tuned else ():
            assert self._tuned
            recipe, key = self._tuned.recipe, step.outputs[0].key
            precision = recipe.precision_of(step)
            if precision != recipe.precision and not any(map(is_real, step.reads)):
                continue
            verb = (
                "raised to"
                if key in recipe.raised
                else "now in"
                if precision == recipe.precision
                else "left in"
            )
            how = ", with one scale for its weights" * (key in recipe.per_tensor)
            yield NodeNote(tuple(originals(sorted(nodes))), f"{verb} {precision}{how}")
        for nodes, step in self._source.network:
            if step.inserted == REQUANTIZED:
                yield NodeNote(tuple(originals(sorted(nodes))), "given the scale that its op needs")
        for node in rewrites.nodes:
            if names := [name for name in node.lowering or () if name != "signedness"]:
                yield NodeNote(node.originals, f"rewritten by {' + '.join(names)}")


def _described(info: TensorInfo) -> str:
    scale = f", {info.quantization}" if info.quantization else ""
    return f"{quoted(info.name)}: {info.dtype}{format_shape(info.shape)}{scale}"
