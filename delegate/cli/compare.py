"""`delegate compare`: where did the numbers change?"""

import json
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from delegate.cli.flags import Flags, Html, Mean, ModelPath, Std, with_flags
from delegate.cli.page import write_page
from delegate.data.arrays import read_inputs
from delegate.data.folders import each_run
from delegate.data.images import ImageReader
from delegate.errors import InputError
from delegate.files import PAGE
from delegate.progress import tracked
from delegate.session.samples import random_inputs
from delegate.text import printable

if TYPE_CHECKING:
    from delegate.reports.compare.comparison import Comparer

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
    mean: Mean = None,
    std: Std = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For the random input.")] = 0,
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
    as_json: Annotated[bool, typer.Option("--json", help="Print every node, as JSON.")] = False,
    html: Html = None,
) -> None:
    """Find the first node whose numbers on the device differ from a reference's."""
    from delegate.reports.compare.comparison import Comparer

    flags.check_output(PAGE, html, model, *inputs or ())
    shapes, images = flags.input_shapes(), ImageReader.from_flags(mean, std)
    with (
        flags.delegate() as npu,
        closing(Comparer(model, npu, against, tolerance, sweep, flags.signature, shapes)) as runs,
    ):
        if inputs:
            _run_files(runs, inputs, images)
        else:
            images.check_used()
            print(f"No --input given: using random input with seed {seed}.", file=sys.stderr)
            runs.run(random_inputs(runs.planning, seed))
        result = runs.result()
        if html:
            write_page(html, result, model, npu, flags)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if result.first_divergence is not None:
        raise typer.Exit(1)


def _run_files(comparer: "Comparer", entries: list[str], images: ImageReader) -> None:
    runs = each_run(entries, [info.name for info in comparer.inputs])
    for run in tracked(runs, "Comparing", len(runs), len(runs) > 1):
        arrays = read_inputs(run, comparer.inputs, images)
        images.check_used()
        try:
            comparer.run(arrays)
        except InputError as error:
            raise InputError(f"{printable(', '.join(run))}: {error}") from None
