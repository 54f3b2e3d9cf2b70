"""Puts the steps of a fit together."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Literal

from delegate.data.dataset import Data, Dataset, Preparation, Scaling, image_reader
from delegate.data.fidelity import ReferenceModel
from delegate.device.protocol import FileFormat
from delegate.errors import ConfigError
from delegate.files import PathName
from delegate.fitting.assessment import AccuracyBudget, Criteria
from delegate.fitting.board import BoardBudget
from delegate.fitting.calibration import SampleWorkers
from delegate.fitting.confirmation import DeviceRunner, on_noise
from delegate.fitting.corrections import Corrections, is_exact
from delegate.fitting.findings import findings
from delegate.fitting.labelled import LabelledData, Top1Measurer
from delegate.fitting.measuring import SourceModel
from delegate.fitting.outputs import with_outputs, with_split_outputs
from delegate.fitting.precisions import FixedPrecisions, Settings
from delegate.fitting.report import Fitted
from delegate.fitting.samples import choose_samples
from delegate.fitting.search import FitSearch
from delegate.graph.host.base import is_stateful
from delegate.planner.interface import ShapesByName
from delegate.planner.target import Target
from delegate.planner.writing.file_formats import OUTPUT_KINDS
from delegate.planner.writing.fittable import Fittable
from delegate.progress import tracked
from delegate.reports.naming import source_name
from delegate.rules.quantization.edges import with_real_edges
from delegate.session.delegate import Delegate, link_of, target_of
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel
from delegate.text import printable


def fit(
    model: ModelLike,
    device: Delegate,
    calibration: Data | None = None,
    *,
    file_format: FileFormat | None = None,
    precision: str = "auto",
    set: Settings = (),
    weights: str = "auto",
    outputs: Sequence[str] = (),
    split_outputs: bool = False,
    io: Literal["device", "float"] | None = None,
    channels_last: bool = False,
    data: Data | None = None,
    scored: str | None = None,
    max_drop: float | None = None,
    min_sqnr: float | None = None,
    flash: int | None = None,
    sram: int | None = None,
    max_latency: float | None = None,
    alternatives: bool = False,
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
        model: What `load` takes or returns. Its `signature` is the only one that is written.
        device: The device to fit.
        calibration: Typical inputs. A model that is quantized already needs none.
        file_format: "tflite" or "onnx". By default, the one that the device's toolchain takes.
        precision: "auto" raises to 16 bits what needs it. "int8", "uint8", "int16", "uint16",
            "dynamic range", "float16" and "float32" fix the choice.
        set: Fixes it for some nodes, as {"blocks.3.*": "int16"} or ["Softmax=float32"]. A pattern
            is a node's id or name, an op, or a module's path.
        weights: "int8", "uint8" or "int4", for each layer that the device takes so. "auto" is the
            first of these that it takes.
        outputs: Cuts the model at the tensors or nodes of these names.
        split_outputs: Makes an output of each part of one that is concatenated.
        io: "device" gives the inputs and outputs the device's type, and "float" gives them float32.
            The default for TFLite is "device". An ONNX file keeps the source's types.
        channels_last: As for `export`.
        data: Labelled samples, on which top-1 is measured.
        scored: The output that has the class scores, if more than one could.
        max_drop: The most points of top-1 to lose on `data`.
        min_sqnr: The least SQNR of any part of any output, in decibels.
        flash: The most bytes for the compiled file. Like the next two, the compiler judges it.
        sram: The most bytes of SRAM.
        max_latency: The most seconds for a run, on the device and its host.
        alternatives: Also measures faster, smaller and more accurate files, for the page to plot.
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
    file_format = file_format or target.info.file_format
    if io not in ("device", "float", None):
        raise ConfigError(f'io is "device" or "float", not {io!r}')
    budget = AccuracyBudget(min_sqnr, max_drop)
    board = BoardBudget(flash, sram, max_latency)
    target = _for_format(target, file_format, board)
    board.check_device(target.info)
    if max_drop is not None and data is None:
        raise ConfigError("a budget for top-1 needs labelled samples; give --data")
    if min_sqnr is not None and calibration is None:
        raise ConfigError("a budget for the SQNR is measured on samples; give --calibration")
    requires_full = target.options.require_full
    target = replace(target, options=replace(target.options, require_full=False))
    parsed = parse(model, example_inputs=example_inputs, input_shapes=input_shapes)
    parsed.check_not_compiled()
    parsed = parsed.chosen_entry_point()
    if outputs:
        parsed = with_outputs(parsed, outputs)
    if split_outputs:
        parsed = with_split_outputs(parsed)
    subject = _subject(parsed, calibration, data)
    planning = parsed.planning(target)
    precisions = FixedPrecisions.parsed(precision, set, weights, planning)
    precisions.check_format(file_format)
    reference = ReferenceModel(planning, scored)
    has_state = any(is_stateful(each.graph) for each in planning.inferences.values())

    preparation = Preparation(image_reader(mean, std), labels, truth)
    preparation.images.check_plausible()
    labelled = None if data is None else LabelledData(data, reference, preparation)
    samples = None
    if calibration is not None:
        dataset = Dataset(calibration, reference.inputs, replace(preparation, truth=None))
        examples = tracked(dataset, "Reading samples", dataset.count, progress)
        samples = choose_samples(examples, reference, is_sequence=has_state)
        shapes = {name: x.shape for name, x in samples.usual[0].inputs.items()}
        if planning.per_shape and any(info.shape != shapes[info.name] for info in reference.inputs):
            planning = parsed.with_shapes(shapes).planning(target)
    elif planning.per_shape and file_format == "onnx":  # which stores no size for an open dim
        tensors = planning.first_inferences()[planning.signature.graph].tensors
        shapes = {name: tensors[i].expected_shape for name, i in planning.signature.inputs.items()}
        planning = parsed.with_shapes(shapes).planning(target)
    preparation.images.check_used()

    fittable = Fittable(
        planning, file_format, channels_last=channels_last, attaches_op_map=flash is not None
    )
    if fittable.is_quantized and precisions.are_set:
        raise ConfigError(f"{parsed.model.name} is quantized already, and keeps its precision")
    if fittable.is_quantized and io == "float":
        fittable.graph = with_real_edges(fittable.graph, fittable.conversion.scheme)
    if scaling := preparation.images.scaling_used(reference.inputs):
        fittable.conversion.pixel_scaling = scaling
    source = SourceModel(parsed, reference, fittable.conversion.layout)
    top1 = Top1Measurer(labelled, source) if labelled else None
    criteria = Criteria(source, samples, top1, budget)
    if not is_exact(target.info) and (tried := criteria.held_out or on_noise(source, planning)):
        is_rough = fittable.is_quantized or not samples
        criteria.device = DeviceRunner(link_of(device), source, tried, is_rough, progress)
    search = FitSearch(
        fittable,
        Corrections(target),
        criteria,
        precisions,
        float_io=io == "float" if io else file_format == "onnx",
        workers=SampleWorkers(None if has_state else executor, progress),
        board=board,
        tries_alternatives=alternatives,
    )
    fitted = findings(search, search.run(), planning, requires_full=requires_full)
    sources = (parsed.path, calibration, data, labels, truth)
    return replace(fitted, _sources=sources, _subject=subject)


def _for_format(target: Target, file_format: FileFormat, board: BoardBudget) -> Target:
    """A compiler has nothing to say of a file in another format than its own."""
    if file_format not in OUTPUT_KINDS:
        raise ConfigError(f'file_format is "tflite" or "onnx", not {file_format!r}')
    info = target.info
    if file_format == info.file_format:
        return target
    if info.file_format == "onnx":
        raise ConfigError(f"{printable(info.name)} takes ONNX; end the output's name with .onnx")
    if board.is_set and info.compiler:
        raise ConfigError(
            f"{printable(info.compiler)} judges the budgets, and takes only TFLite;"
            " end the output's name with .tflite"
        )
    return replace(target, info=replace(info, compiler="", host_runtime=""))


def _subject(model: ParsedModel, calibration: Data | None, data: Data | None) -> tuple[str, ...]:
    given = {"Model": model, "Calibration": calibration, "Data": data}
    return tuple(f"{title}: {source_name(x)}" for title, x in given.items() if x is not None)
