"""`delegate run`: one run of a model."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from delegate.cli.flags import Flags, Inputs, LabelsFile, Mean, ModelPath, Seed, Std, with_flags
from delegate.data.arrays import read_inputs, write_outputs
from delegate.data.images import ImageReader
from delegate.data.labels import Labels, top_classes
from delegate.files import ARRAYS
from delegate.ir.tensors import Array, format_shape
from delegate.session.samples import random_inputs
from delegate.session.session import Session
from delegate.text import printable


@with_flags
def run(
    flags: Flags,
    model: ModelPath,
    inputs: Inputs = None,
    mean: Mean = None,
    std: Std = None,
    seed: Seed = 0,
    labels: LabelsFile = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.npz", help="Save the outputs here.")
    ] = None,
) -> None:
    """Run a model once, and print its outputs. With --labels, print the top classes."""
    flags.check_output(ARRAYS, output, model, labels, *inputs or ())
    shapes, images = flags.input_shapes(), ImageReader.from_flags(mean, std)
    known = labels and Labels.read(labels)
    with (
        flags.delegate() as npu,
        Session(model, npu, signature=flags.signature, input_shapes=shapes) as session,
    ):
        results = session.run(given_or_random(session, inputs, images, seed))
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


def given_or_random(
    session: Session, inputs: list[str] | None, images: ImageReader, seed: int
) -> dict[str, Array]:
    if inputs:
        arrays = read_inputs(inputs, session.inputs, images)
    else:
        print(f"No --input given: using random input with seed {seed}.", file=sys.stderr)
        arrays = random_inputs(session._planning, seed)
    images.check_used()
    return arrays
