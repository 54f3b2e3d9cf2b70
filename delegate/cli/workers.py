"""The flags that spread samples over processes or a cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Annotated
from urllib.parse import urlsplit

from typer import Option

from delegate.cli.pool import local_pool
from delegate.errors import ConfigError
from delegate.extras import needs_extra
from delegate.text import printable, quoted

Jobs = Annotated[int | None, Option(metavar="N", min=1, max=256, help="Use N local processes.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster.")]


def workers(jobs: int | None, scheduler: str | None) -> AbstractContextManager[Executor | None]:
    if jobs and scheduler:
        raise ConfigError("give --jobs or --scheduler, not both")
    if scheduler:
        return _cluster(scheduler)
    if jobs and jobs > 1:
        return local_pool(jobs)
    return nullcontext()


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    with needs_extra("dask", "--scheduler"):
        from distributed import Client
    try:
        _check_host_and_port(address)
        client = Client(address, timeout=10, set_as_default=False)
    except Exception as error:  # Dask has no one type for an address that it cannot use
        problem = printable(str(error) or type(error).__name__)
        raise ConfigError(
            f"--scheduler {quoted(address)}: {problem}; expected a Dask scheduler's address,"
            " such as tcp://HOST:8786"
        ) from None
    with client:
        yield client.get_executor(pure=False)


def _check_host_and_port(address: str) -> None:
    """Dask would try these until its timeout, and take a port above 65535 for another one."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname:
        raise ValueError("it names no host")
    if parts.port == 0:  # reading it checks the range
        raise ValueError("no server has port 0")
