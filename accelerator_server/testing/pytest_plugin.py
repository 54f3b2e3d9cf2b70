"""The `accelerator` fixture and marker.

Every pytest run beside this package loads this module, so it imports the rest only on use.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from accelerator_server.testing.fixture import Accelerator

_RUNNING: pytest.StashKey[Accelerator] = pytest.StashKey()
_PASSED: pytest.StashKey[bool] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "accelerator(device): what the accelerator fixture serves: a built-in profile's name,"
        " a profile's path or a Device",
    )


@pytest.fixture
def accelerator(request: pytest.FixtureRequest) -> Iterator[Accelerator]:
    """A real accelerator server for this test alone, with scripted faults and recorded calls."""
    from accelerator_server.testing.fixture import Accelerator, unfired_faults

    stash = request.node.stash
    with Accelerator(_chosen_device(request)) as running:
        stash[_RUNNING] = running
        stash[_PASSED] = False
        yield running
        del stash[_RUNNING]  # items last as long as the run, and the records can be large
    if stash[_PASSED] and (report := unfired_faults(running)):
        pytest.fail(report, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fails a test whose faults did not fire. In teardown, that would only count as an error."""
    yield
    if running := item.stash.get(_RUNNING, None):
        from accelerator_server.testing.fixture import unfired_faults

        # Other fixtures may yet release their models, so those faults have until teardown.
        if report := unfired_faults(running, except_on="release"):
            pytest.fail(report, pytrace=False)
        item.stash[_PASSED] = True


def _chosen_device(request: pytest.FixtureRequest) -> Any:
    if hasattr(request, "param"):
        return request.param
    if (marker := request.node.get_closest_marker("accelerator")) is None:
        return "reference"
    given = [*marker.args, *marker.kwargs.values()]
    if len(given) > 1 or not marker.kwargs.keys() <= {"device", "profile"}:
        pytest.fail('the marker takes one device, as in accelerator("ethos-u55")', pytrace=False)
    return given[0] if given else "reference"
