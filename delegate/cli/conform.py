"""The command `conform`: the contract suite, against any server or profile."""

from functools import partial
from typing import Annotated

import typer

from delegate.cli.flags import AsJson, CaFile, DeviceName
from delegate.cli.printing import print_json


def conform(
    device: Annotated[
        str,
        typer.Option(
            metavar="D", help="A server's address, a built-in device, or a profile (.toml)."
        ),
    ] = "reference",
    device_name: DeviceName = None,
    ca_file: CaFile = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each answer.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Check that a server and its device keep the contract of accelerator.proto."""
    from delegate import testing

    result = testing.conform(
        device,
        device_name=device_name,
        timeout=timeout,
        ca_file=ca_file,
        on_check=None if as_json else partial(print, flush=True),
    )
    if as_json:
        print_json(result.to_dict())
    else:
        print(result.summary())
    if not result.passed:
        raise typer.Exit(1)
