"""Delegate: a device, and the options for placing models on it."""

import os
import weakref
from collections.abc import Iterable
from typing import Self

from delegate.device.protocol import Preference, Priority
from delegate.errors import ConfigError
from delegate.graph.host.custom import CustomOps
from delegate.planner.interface import ShapesByName
from delegate.planner.options import OnError, Options
from delegate.planner.plan import Plan
from delegate.planner.target import Target
from delegate.rules.lowerings.hybrid import Hybrid
from delegate.session import redirect
from delegate.session.link import DeviceSpec, Link
from delegate.session.loading import ModelLike, parse
from delegate.session.recipe import DelegateRecipe


class Delegate:
    """Connects to a device. Any number of sessions and threads may share it.

    Args:
        device: A built-in profile's name or a profile's path, for which a server is started as a
            child process; a server's address, `grpc://HOST:PORT`, `grpcs://HOST:PORT` or
            `unix:PATH`; or any `Device`.
        device_name: Which of a server's devices to use, if it has several.
        max_partitions: The most partitions per graph. Those with the most work are kept.
        min_partition_nodes: Smaller partitions stay on the CPU.
        exclude: Op names, node ids and module paths with wildcards that stay on the CPU. A name
            that matches no node gives a warning with the nearest ones.
        require_full: Raise PlacementError if any node's placement is `cpu`. The CPU never stands in
            for the device either: a failed run raises DeviceError, whatever `on_error` says.
        hybrid: For a float input with quantized weights: only "dequantize", only "qd8", or, with
            "auto", the first of these that the device takes.
        on_error: After a device failure, "fallback" finishes on the CPU, with a FallbackWarning
            and an event in `Session.fallbacks`. "raise" raises DeviceError.
        allow_fp16: Lets the device compute float32 operations in half precision.
        prepare_timeout: Seconds that a server may take to answer a query or to prepare.
        execute_timeout: Seconds that a server may take to run a partition. After a timeout, the
            rest of that run does not call the device.
        run_timeout: Seconds from the start of a run by which the device must have run all its
            partitions.
        preference: What the device compiles for: "low_power", "fast_single_answer" or
            "sustained_speed".
        priority: "low", "medium" or "high", among the calls that wait for a server.
        cache_dir: A folder that keeps the device's answers to planning, and its work in preparing,
            for a quicker start. Processes may share it.
        token: The bearer token for a server. By default, $DELEGATE_TOKEN. "" sends none. Workers
            other than those of a `ProcessPoolExecutor` are not given it, and use their own
            $DELEGATE_TOKEN.
        ca_file: The PEM certificates to trust for `grpcs://`, in place of the public ones.
    """

    def __init__(
        self,
        device: DeviceSpec = "reference",
        *,
        device_name: str | None = None,
        max_partitions: int | None = None,
        min_partition_nodes: int = 1,
        exclude: Iterable[str | int] | None = None,
        require_full: bool = False,
        hybrid: Hybrid = "auto",
        on_error: OnError = "fallback",
        allow_fp16: bool = False,
        prepare_timeout: float = 300,
        execute_timeout: float = 60,
        run_timeout: float | None = None,
        preference: Preference | None = None,
        priority: Priority | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        device, device_name = redirect.resolve(device, device_name)
        options = Options.checked(
            exclude,
            device_name=device_name,
            max_partitions=max_partitions,
            min_partition_nodes=min_partition_nodes,
            require_full=require_full,
            hybrid=hybrid,
            on_error=on_error,
            allow_fp16=allow_fp16,
            prepare_timeout=prepare_timeout,
            execute_timeout=execute_timeout,
            run_timeout=run_timeout,
            preference=preference,
            priority=priority,
            cache_dir=cache_dir,
            ca_file=ca_file,
        )
        self._link = Link(device, options, token)
        self._recipe = DelegateRecipe(Delegate, device, options, token)
        self._close = weakref.finalize(self, self._link.close)

    @property
    def address(self) -> str | None:
        """The server's address, which another Delegate accepts. None for a Device object."""
        return self._link.address

    def plan(
        self,
        model: ModelLike,
        *,
        signature: str | None = None,
        input_shapes: ShapesByName | None = None,
        custom_ops: CustomOps | None = None,
    ) -> Plan:
        """Plans a model as a Session would. Nodes that have no kernel are shown, not raised.

        Unless the device is a simulated one, each partition is prepared and released. A failure
        that may pass, or a query's that blames no node, is raised whatever `on_error` says.
        """
        parsed = parse(model, custom_ops=custom_ops, signature=signature, input_shapes=input_shapes)
        planning = parsed.planning(self._link.target)
        return planning.report(planning.rehearsed_schedules())

    def wait_for_device(self, timeout: float = 60) -> None:
        """Sleeps until the device answers, after which the next run tries it.

        Raises DeviceError if it has not answered within `timeout` seconds.
        """
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        self._link.wait_for_device(timeout)

    def close(self) -> None:
        """Frees what is prepared on the device, and ends the server if this Delegate started it."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def link_of(device: Delegate) -> Link:
    """The open device behind a Delegate. Raises ConfigError if the caller gave something else."""
    if not isinstance(device, Delegate):
        example = device if isinstance(device, str) else "reference"
        raise ConfigError(
            f"device must be a Delegate, such as Delegate({example!r}), not {type(device).__name__}"
        )
    return device._link  # noqa: SLF001 (this module's own class)


def target_of(device: Delegate | None) -> Target | None:
    """What to plan for. None stands for the CPU."""
    return None if device is None else link_of(device).target


def recipe_of(device: Delegate) -> DelegateRecipe[Delegate]:
    """Makes a Delegate like this one, also in another process."""
    return device._recipe  # noqa: SLF001 (this module's own class)
