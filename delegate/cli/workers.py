"""The flags that spread samples over processes or a cluster."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Annotated

from threadpoolctl import threadpool_limits
from typer import Option

from delegate.errors import ConfigError
from delegate.extras import needs_extra
from delegate.text import quoted

Jobs = Annotated[int | None, Option(metavar="N", min=1, max=256, help="Use N local processes.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster.")]


@contextmanager
def workers(jobs: int | None, scheduler: str | None) -> Iterator[Executor | None]:
    if jobs and scheduler:
        raise ConfigError("give --jobs or --scheduler, not both")
    with ExitStack() as stack:
        if scheduler:
            with needs_extra("dask", "--scheduler"):
                from distributed import Client
            try:
                client = stack.enter_context(Client(scheduler, timeout=10, set_as_default=False))
            except (OSError, ValueError) as error:
                raise ConfigError(f"--scheduler {quoted(scheduler)}: {error}") from None
            yield client.get_executor(pure=False)
        elif jobs and jobs > 1:  # gRPC does not survive a fork
            context = multiprocessing.get_context("spawn")
            yield stack.enter_context(ProcessPoolExecutor(jobs, context, _use_one_core))
        else:
            yield None


def _use_one_core() -> None:
    threadpool_limits(1)
