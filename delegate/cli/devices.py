"""`delegate devices`: what there is, and what each takes."""

from typing import Annotated

from typer import Argument

from delegate.cli.flags import AsJson, CaFile
from delegate.cli.printing import print_result
from delegate.session import device_list


def devices(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="A built-in device, a profile, or a server's address."),
    ] = None,
    ca_file: CaFile = None,
    as_json: AsJson = False,
) -> None:
    """List the devices, or show one's limits."""
    print_result(device_list.devices(name, ca_file=ca_file), as_json)
