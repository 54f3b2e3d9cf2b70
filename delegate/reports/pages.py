"""`write_html`, for the two reports that draw the model's graph."""

from delegate.errors import ConfigError
from delegate.files import PathName
from delegate.reports.comparing.differences import Comparison
from delegate.reports.estimating.figures import Estimate
from delegate.reports.explaining.findings import Explanation


def write_html(
    result: Explanation | Comparison,
    path: PathName,
    *,
    estimate: Estimate | None = None,
    data_name: str = "",
) -> None:
    """Saves the graph and the findings as a page, as the result's own `write_html` does.

    Args:
        estimate: Adds the time of a run, and each node's cost.
        data_name: What the page calls the inputs of a comparison.
    """
    if isinstance(result, Comparison):
        result.write_html(path, estimate=estimate, data_name=data_name)
    elif isinstance(result, Explanation):
        result.write_html(path, estimate=estimate)
    else:
        raise ConfigError(f"expected an Explanation or a Comparison, not a {type(result).__name__}")
