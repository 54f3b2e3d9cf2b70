"""`delegate compare`: where did the numbers change?"""

import json
import sys
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from delegate.cli.flags import AsJson, Flags, Html, Mean, ModelPath, Seed, Std, with_flags
from delegate.cli.page import write_page
from delegate.data.arrays import read_inputs
from delegate.data.dataset import Dataset, Preparation
from delegate.data.folders import each_run
from delegate.data.images import ImageReader
from delegate.errors import ConfigError, InputError
from delegate.files import PAGE
from delegate.progress import tracked
from delegate.session.samples import random_inputs
from delegate.text import counted, printable

if TYPE_CHECKING:
    from delegate.reports.comparing.comparison import Comparer

Against = Literal["cpu", "litert", "onnxruntime"]  # importing the reports' would slow every command


@with_flags
def compare(
    flags: Flags,
    model: ModelPath,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]PATH",
            help="A .npy, .npz or image file, or a folder of them. Repeatable. Default: random.",
        ),
    ] = None,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="A data set, as for evaluate.")
    ] = None,
    sample: Annotated[
        list[int] | None, Option(metavar="N", min=0, help="Only this one of --data. Repeatable.")
    ] = None,
    mean: Mean = None,
    std: Std = None,
    seed: Seed = 0,
    against: Annotated[Against, typer.Option(help="The reference.")] = "cpu",
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="Every node's own error may be this share of the peak. For integers, 1 or more"
            " counts steps. Default: by the plan.",
        ),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Repeat under each rounding rule, and in float16.")
    ] = False,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Find the first node whose numbers on the device differ from a reference's."""
    from delegate.reports.comparing.comparison import Comparer

    flags.check_output(PAGE, html, model, data, *inputs or ())
    if (data and inputs) or (sample and not data):
        raise ConfigError("give --input or --data, and --sample only with --data")
    shapes, images = flags.input_shapes(), ImageReader.from_flags(mean, std)
    with (
        flags.delegate() as npu,
        closing(Comparer(model, npu, against, tolerance, sweep, flags.signature, shapes)) as runs,
    ):
        if data:
            dataset = Dataset(data, runs.inputs, Preparation(images))
            images.check_used()
            _run_samples(runs, dataset, {*(sample or ())})
        elif inputs:
            _run_files(runs, inputs, images)
        else:
            images.check_used()
            print(f"No --input given: using random input with seed {seed}.", file=sys.stderr)
            runs.run(random_inputs(runs.planning, seed))
        result = runs.result()
        if html:
            write_page(html, result, model, npu, flags, _data_name(data, sample, inputs, seed))
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if not result.passed:
        raise typer.Exit(1)


def _data_name(
    data: str | None, samples: list[int] | None, inputs: list[str] | None, seed: int
) -> str:
    from delegate.reports.naming import source_name

    if data and samples:
        return f"{source_name(data)}, sample {', '.join(map(str, samples))}"
    if data:
        return source_name(data)
    if inputs:
        return ", ".join(source_name(entry.rpartition("=")[2]) for entry in inputs)
    return f"random input with seed {seed}"


def _run_files(comparer: "Comparer", entries: list[str], images: ImageReader) -> None:
    runs = each_run(entries, [info.name for info in comparer.inputs])
    for run in tracked(runs, "Comparing", len(runs), len(runs) > 1):
        arrays = read_inputs(run, comparer.inputs, images)
        images.check_used()
        try:
            comparer.run(arrays, ", ".join(run))
        except InputError as error:
            raise InputError(f"{printable(', '.join(run))}: {error}") from None


def _run_samples(comparer: "Comparer", dataset: Dataset, wanted: set[int]) -> None:
    if max(wanted, default=0) >= (count := dataset.count or 0):
        raise InputError(f"{dataset.name} has {counted(count, 'sample')}, numbered from 0")
    chosen = (example for number, example in enumerate(dataset) if number in wanted or not wanted)
    for example in tracked(
        islice(chosen, len(wanted) or count), "Comparing", len(wanted) or count, len(wanted) != 1
    ):
        comparer.run(example.inputs, example.name)
