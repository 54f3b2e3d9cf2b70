"""`delegate probe`: a profile from a device's own answers."""

from pathlib import Path
from typing import Annotated

from typer import Option

from delegate.cli.flags import AsJson, CaFile, DeviceName, Flags
from delegate.cli.printing import print_result
from delegate.files import PROFILE


def probe(
    device: Annotated[str, Option(metavar="D", help="A server's address, or any other device.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PROFILE.toml", help="The profile to write.")
    ],
    device_name: DeviceName = None,
    ca_file: CaFile = None,
    as_json: AsJson = False,
) -> None:
    """Ask a device about a sweep of single ops, and write a profile that predicts its answers."""
    from delegate.reports.probing.probe import probe as sweep

    flags = Flags(device=device, device_name=device_name, ca_file=ca_file)
    flags.check_output(PROFILE, output)
    with flags.delegate() as npu:
        result = sweep(npu, progress=True)
    result.save(output)
    print_result(result, as_json)
