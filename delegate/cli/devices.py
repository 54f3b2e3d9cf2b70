"""`delegate devices`: what there is, and what each takes."""

from contextlib import ExitStack
from typing import Annotated

from typer import Argument

from delegate.cli.flags import CaFile
from delegate.session.link import connect
from delegate.text import printable, table


def devices(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="A built-in device, a profile, or a server's address."),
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
