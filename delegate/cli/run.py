"""`delegate run`: one run of a model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from delegate import running
from delegate.cli.flags import (
    SESSION,
    AsJson,
    Flags,
    Inputs,
    LabelsFile,
    Mean,
    ModelPath,
    Seed,
    Std,
    with_flags,
)
from delegate.cli.printing import announce_random_input, print_message, print_result
from delegate.files import ARRAYS


@with_flags(*SESSION)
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
    as_json: AsJson = False,
) -> None:
    """Run a model once, and print its outputs. With --labels, print the top classes."""
    flags.check_output(ARRAYS, output, model, labels, *inputs or ())
    loaded = flags.load(model)
    with flags.delegate() as npu:
        result = running.run(
            loaded, npu, inputs or None, mean=mean, std=std, seed=seed, labels=labels
        )
    if not inputs:
        announce_random_input(seed)
    print_message(result.plan.summary())
    if output:
        result.save(output)
    print_result(result, as_json)
