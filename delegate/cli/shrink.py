"""`delegate shrink`: a small model to send to a device's vendor."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from delegate.cli.flags import AsJson, Flags, Inputs, Mean, ModelPath, Seed, Std, with_flags
from delegate.cli.run import given_or_random
from delegate.data.images import ImageReader
from delegate.session.session import Session
from delegate.text import printable


@with_flags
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

    check_folder(
        output,
        [model, *(part for entry in inputs or () for part in (entry, entry.partition("=")[2]))],
    )
    shapes = flags.input_shapes()
    with Session(model, signature=flags.signature, input_shapes=shapes) as session:
        arrays = given_or_random(session, inputs, ImageReader.from_flags(mean, std), seed)
    with flags.delegate() as npu:
        result = search(
            model,
            npu,
            arrays,
            keep_values=keep_values,
            signature=flags.signature,
            input_shapes=shapes,
        )
    result.save(output)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    print(f"Wrote {printable(str(output))}.", file=sys.stderr)
