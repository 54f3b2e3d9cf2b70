"""The command `conform`: the contract suite, against any server or profile."""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from typing import Annotated

import typer

from delegate.cli.flags import AsJson, CaFile, DeviceName
from delegate.errors import ConfigError
from delegate.session.link import connect
from delegate.text import printable

_MOST_SECONDS = 86_400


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
    # These would slow every command.
    from delegate.testing.contract.lowering_checks import check_lowerings
    from delegate.testing.contract.suite import CHECKS, Suite

    if not 0 < timeout <= _MOST_SECONDS:
        raise ConfigError(f"--timeout is {timeout:g}, not above 0 and at most {_MOST_SECONDS:,}")
    if device.lower() == "cpu":
        raise ConfigError("conform needs a device, and --device is cpu")
    results, width = [], max(map(len, CHECKS))
    with ExitStack() as stack:
        first = connect(device, stack, ca_file=ca_file)
        suite = Suite(first.another, device_name, timeout)
        for result in chain(suite.results(), check_lowerings()):
            results.append(result)
            if not as_json:
                line = f"{result.status:7}  {result.name:{width}}  {printable(result.message)}"
                print(line.rstrip(), flush=True)
    counts = Counter(result.status for result in results)
    if as_json:
        report = {"format_version": 1, "device": suite.device, "passed": not counts["failed"]}
        print(json.dumps({**report, "checks": list(map(asdict, results))}, indent=2))
    else:
        summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        print(f"{printable(suite.device)}: {summary}")
    if counts["failed"]:
        raise typer.Exit(1)
