"""`delegate explain`: why each node is where it is, on one device or on several."""

import json
from dataclasses import replace
from typing import Annotated, Literal

import typer

from delegate.cli.flags import AsJson, Flags, Html, ModelPath, with_flags
from delegate.cli.page import write_page
from delegate.errors import ConfigError
from delegate.files import PAGE


@with_flags
def explain(
    flags: Flags,
    model: ModelPath,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="D",
            help="A built-in device, a profile (.toml), a server's address, or cpu."
            " Repeat it to put devices side by side. Default: reference.",
        ),
    ] = None,
    node: Annotated[
        str | None,
        typer.Option(metavar="ID|NAME", help="Follow one node through each lowering and verdict."),
    ] = None,
    by: Annotated[
        Literal["node", "module"], typer.Option(help="What the table has a row for.")
    ] = "node",
    every_node: Annotated[
        bool, typer.Option("--all", help="List every node and operation, however many.")
    ] = False,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Show where each node would run and why, and what to fix first."""
    from delegate import reports

    if html and len(device or ()) > 1:
        raise ConfigError("--html draws the model on one device; give --device once")
    flags.check_output(PAGE, html, model, *device or ())
    shapes, found = flags.input_shapes(), []
    for name in device or [flags.device]:
        with replace(flags, device=name).delegate() as npu:
            found.append(
                reports.explain(model, npu, signature=flags.signature, input_shapes=shapes)
            )
            if html:
                write_page(html, found[0], model, npu, flags)
    if node is not None:
        trails = [explanation.follow(node) for explanation in found]
        first, *others = documents = [trail.to_dict() for trail in trails]
        both = {"format_version": first["format_version"], "devices": documents}
        text = "\n\n".join(map(str, trails))
        print(json.dumps(both if others else first, indent=2) if as_json else text)
        return
    if by == "module" and not as_json:
        print(*(each.text(by_module=True) for each in found), sep="\n\n")
        return
    result = found[0] if len(found) == 1 else reports.SideBySide(tuple(found))
    print(json.dumps(result.to_dict(), indent=2) if as_json else result.text(every_node=every_node))
