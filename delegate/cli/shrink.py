"""`delegate shrink`: a small model to send to a device's vendor."""

from pathlib import Path
from typing import Annotated

from typer import Option

from delegate.cli.flags import (
    DEVICE,
    EXECUTION,
    MODEL,
    AsJson,
    Flags,
    Inputs,
    Mean,
    ModelPath,
    Seed,
    Std,
    with_flags,
)
from delegate.cli.printing import announce_random_input, print_message, print_result
from delegate.text import printable


@with_flags(*MODEL, *DEVICE, *EXECUTION, "run_timeout")
def shrink(
    flags: Flags,
    model: ModelPath,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    inputs: Inputs = None,
    mean: Mean = None,
    std: Std = None,
    seed: Seed = 0,
    keep_values: Annotated[
        bool, Option("--keep-values", help="Keep the weights and inputs of the nodes that remain.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Cut a model that fails on the device down to a few nodes, with none of its secrets."""
    from delegate.reports.shrinking.reproducer import check_folder
    from delegate.reports.shrinking.shrink import shrink as search

    named_files = [entry.partition("=")[2] for entry in inputs or ()]
    check_folder(output, [model, *(inputs or ()), *named_files])
    loaded = flags.load(model)
    with flags.delegate() as npu:
        if not inputs:
            announce_random_input(seed)
        result = search(
            loaded, npu, inputs or None, mean=mean, std=std, seed=seed, keep_values=keep_values
        )
    result.save(output)
    print_result(result, as_json)
    print_message(f"Wrote {printable(str(output))}.")
