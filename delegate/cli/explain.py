"""`delegate explain`: why each node is where it is, on one device or on several."""

from typing import Annotated, Literal

import typer

from delegate.cli.flags import PLANNING, AsJson, Flags, Html, ModelPath, with_flags
from delegate.cli.printing import print_json, print_result
from delegate.errors import ConfigError
from delegate.files import PAGE


@with_flags(*PLANNING)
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
    loaded = flags.load(model)
    explanations = []
    for name in device or [flags.device]:
        with flags.delegate(name) as npu:
            explanation = reports.explain(loaded, npu)
            if html:
                does_compile = not (explanation.toolchain and explanation.toolchain.failed_nodes)
                cost = reports.estimate(loaded, npu) if npu and does_compile else None
                explanation.write_html(html, estimate=cost)
        explanations.append(explanation)

    result = explanations[0] if len(explanations) == 1 else reports.SideBySide(tuple(explanations))
    if node is not None:
        print_result(result.follow(node), as_json)
    elif as_json:
        print_json(result.to_dict())
    else:
        print(result.text(every_node=every_node, by_module=by == "module"))
