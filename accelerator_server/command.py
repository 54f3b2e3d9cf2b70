"""The `accelerator-server` command."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from enum import StrEnum
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from threadpoolctl import threadpool_limits

from accelerator_server.backends.litert.worker import Kernels, LiteRtSetup
from accelerator_server.backends.onnxruntime.worker import ProviderSetup
from accelerator_server.devices import open_device
from accelerator_server.pool import PooledDevice
from accelerator_server.profiles.profile import built_in_names
from accelerator_server.rpc.limits import make_limits, parse_limits
from accelerator_server.rpc.logs import JsonLines, event
from accelerator_server.rpc.server import serve
from delegate.errors import ConfigError, DelegateError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_SIGNAL_POLL_SECONDS = 0.1
_DEFAULTS = f"[default: {', '.join(f'{k}={v}' for k, v in vars(make_limits({})).items())}]"


class LogLevel(StrEnum):
    INFO = "info"
    ERROR = "error"
    OFF = "off"


@app.command()
def run(
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="D",
            help="A built-in device's name, or a profile's path. Repeat it to host several."
            "  [default: reference]",
        ),
    ] = None,
    all_devices: Annotated[
        bool, typer.Option("--all-devices", help="Host every built-in device.")
    ] = False,
    litert_kernels: Annotated[
        Kernels | None, typer.Option(help="For --device litert.  [default: xnnpack]")
    ] = None,
    litert_delegate: Annotated[
        str | None,
        typer.Option(metavar="LIBRARY", help="An external delegate for --device litert."),
    ] = None,
    litert_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For that delegate. Repeatable.")
    ] = None,
    onnxruntime_provider: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="For --device onnxruntime.  [default: CPUExecutionProvider]"
        ),
    ] = None,
    onnxruntime_library: Annotated[
        str | None, typer.Option(metavar="LIBRARY", help="That provider's plug-in, if it is one.")
    ] = None,
    onnxruntime_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For that provider. Repeatable.")
    ] = None,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, max=256, help="Run each device in N processes.")
    ] = 1,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT|unix:PATH", help="Port 0 picks a free port.")
    ] = "127.0.0.1:0",
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate and its chain, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate's key, in PEM.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the token that clients must send.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Go beyond loopback without both TLS and a token.")
    ] = False,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=N", help=f"Change a limit. Repeat it for several. {_DEFAULTS}"),
    ] = None,
    faults: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Faults for the devices to suffer.")
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback if no host."
        ),
    ] = None,
    log_level: Annotated[
        LogLevel, typer.Option(case_sensitive=False, help="What to log on stderr, as JSON lines.")
    ] = LogLevel.INFO,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Hosts simulated accelerators over gRPC, until it gets SIGINT or SIGTERM."""
    if version:
        print("npu-delegate", metadata.version("npu-delegate"))
        return
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    threadpool_limits(1)  # requests run side by side, and BLAS threads would fight over the cores
    profiles = [*(built_in_names() if all_devices else []), *(device or [])] or ["reference"]
    log = _start_log(log_level)
    try:
        limits = parse_limits(limit or [])
        runtime = _runtime(profiles, litert_kernels, litert_delegate, litert_option or [])
        provider = _provider(
            profiles, onnxruntime_provider, onnxruntime_library, onnxruntime_option or []
        )
        makers = [partial(open_device, spec, runtime, provider) for spec in profiles]
        server = serve(
            *(
                make() if workers == 1 else PooledDevice(make, workers, make_limits(limits))
                for make in makers
            ),
            listen=listen,
            tls_cert=tls_cert,
            tls_key=tls_key,
            token_file=token_file,
            limits=limits,
            faults=faults,
            metrics=metrics,
            insecure=insecure,
        )
    except DelegateError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    with suppress(BrokenPipeError):
        print(f"listening on {server.address}", flush=True)
        if server.metrics_url:
            print(f"metrics on {server.metrics_url}", flush=True)
    while not stop.wait(_SIGNAL_POLL_SECONDS):  # a signal may arrive on another thread
        pass
    event("stopping")
    server.close(make_limits(limits).shutdown_seconds)
    log.close()
    os._exit(0)  # without waiting for kernels whose clients are gone


def _runtime(
    devices: list[str], kernels: Kernels | None, library: str | None, options: list[str]
) -> LiteRtSetup:
    if (kernels or library) and "litert" not in map(str.lower, devices):
        raise ConfigError("--litert-kernels and --litert-delegate need --device litert")
    if options and not (library and all("=" in option for option in options)):
        raise ConfigError("--litert-option is KEY=VALUE, and needs --litert-delegate")
    return LiteRtSetup(kernels or "xnnpack", library, _pairs(options))


def _provider(
    devices: list[str], name: str | None, library: str | None, options: list[str]
) -> ProviderSetup:
    if name and "onnxruntime" not in map(str.lower, devices):
        raise ConfigError("--onnxruntime-provider needs --device onnxruntime")
    if (library or options) and not name:
        raise ConfigError(
            "--onnxruntime-library and --onnxruntime-option need --onnxruntime-provider"
        )
    if not all("=" in option for option in options):
        raise ConfigError("--onnxruntime-option is KEY=VALUE")
    return ProviderSetup(name, library, _pairs(options)) if name else ProviderSetup()


def _pairs(options: list[str]) -> tuple[tuple[str, str], ...]:
    parts = (option.partition("=") for option in options)
    return tuple((key, value) for key, _, value in parts)


def _start_log(level: LogLevel) -> logging.Handler:
    handler = JsonLines()
    threshold = logging.CRITICAL + 1 if level is LogLevel.OFF else level.name
    logging.basicConfig(handlers=[handler], level=threshold)
    logging.captureWarnings(True)
    return handler
