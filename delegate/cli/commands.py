"""The list of commands, and the short ones. Data goes to stdout, messages to stderr."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from delegate import __version__
from delegate.cli.check import check
from delegate.cli.compare import compare
from delegate.cli.conform import conform
from delegate.cli.estimate import estimate
from delegate.cli.evaluate import evaluate
from delegate.cli.explain import explain
from delegate.cli.export import export
from delegate.cli.fit import fit
from delegate.cli.flags import CaFile, Flags, Mean, ModelPath, Std, with_flags
from delegate.cli.probe import probe
from delegate.data.arrays import read_inputs, write_outputs
from delegate.data.images import ImageReader
from delegate.data.labels import Labels, top_classes
from delegate.files import ARRAYS
from delegate.ir.tensors import format_shape
from delegate.session.link import connect
from delegate.session.samples import random_inputs
from delegate.session.session import Session
from delegate.text import printable, table

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"npu-delegate {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Runs models on a simulated accelerator, and explains where each node went and why."""


@app.command()
@with_flags
def run(
    flags: Flags,
    model: ModelPath,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]FILE",
            help="A .npy, .npz or image file. Repeatable. Default: random.",
        ),
    ] = None,
    mean: Mean = None,
    std: Std = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names. Prints the top classes.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Save the outputs here.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For the random input.")] = 0,
) -> None:
    """Run a model once, and print its outputs."""
    flags.check_output(ARRAYS, output, model, labels, *inputs or ())
    shapes, images = flags.input_shapes(), ImageReader.from_flags(mean, std)
    known = labels and Labels.read(labels)
    with (
        flags.delegate() as npu,
        Session(model, npu, signature=flags.signature, input_shapes=shapes) as session,
    ):
        if inputs:
            arrays = read_inputs(inputs, session.inputs, images)
        else:
            print(f"No --input given: using random input with seed {seed}.", file=sys.stderr)
            arrays = random_inputs(session._planning, seed)
        images.check_used()
        results = session.run(arrays)
        print(session.plan.summary(), file=sys.stderr)
    if output:
        write_outputs(output, results)
    classes = known.for_outputs(results) if known else {}
    for info, array in zip(session.outputs, results.values(), strict=True):
        print(f"{printable(info.name)}: {array.dtype}{format_shape(array.shape)}")
        if info.name in classes:
            print(*top_classes(array, info.quantization, classes[info.name]), sep="\n")
        else:
            print(np.array2string(array, max_line_width=100, threshold=64))


app.command()(explain)
app.command()(check)
app.command()(compare)
app.command()(export)
app.command()(fit)
app.command()(evaluate)
app.command()(estimate)
app.command()(probe)
app.command()(conform)


@app.command()
def devices(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="A built-in device, a profile, or a server's address."
        ),
    ] = None,
    ca_file: CaFile = None,
) -> None:
    """List the built-in devices, or show one's limits."""
    with ExitStack() as stack:
        hosted = connect(name, stack, ca_file=ca_file).devices
    if name is None:
        print(
            *table([("Device", "Description"), *((d.name, d.description) for d in hosted)]),
            sep="\n",
        )
        return
    for device in hosted:
        print(printable(f"{device.name}: {device.description}".removesuffix(": ")))
        print(*(f"  {printable(limit)}" for limit in device.limits), sep="\n")
