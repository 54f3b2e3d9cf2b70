"""The page of `explain` and `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING

from delegate.cli.flags import Flags

if TYPE_CHECKING:
    from delegate import Delegate
    from delegate.reports import Comparison, Explanation


def write_page(
    path: Path,
    result: "Explanation | Comparison",
    model: str,
    npu: "Delegate | None",
    flags: Flags,
    data_name: str = "",
) -> None:
    from delegate import reports

    shapes, cost = flags.input_shapes(), None
    if npu:
        cost = reports.estimate(model, npu, signature=flags.signature, input_shapes=shapes)
    reports.write_html(result, path, estimate=cost, data_name=data_name)
