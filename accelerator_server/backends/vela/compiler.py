"""Vela for one chip on one board. Its answers are cached under `npu-delegate/vela`."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

from accelerator_server.backends.compile_cache import cached_compilation
from accelerator_server.backends.vela.board import PACKAGE, read_board
from accelerator_server.backends.vela.settings import ARM_CONFIG, VelaSettings
from delegate.device.protocol import Compilation

_LARGEST_ARENA = 2**32
"""All that an Ethos-U55 can address. Vela refuses a limit above that."""


def installed_version() -> str | None:
    try:
        return metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        return None


class Vela:
    def __init__(
        self, version: str, settings: VelaSettings, macs: int, figures: Mapping[str, float]
    ) -> None:
        """`figures` are the keys of `[cost]` that replace values in Vela's config."""
        self.name = f"Vela {version}"
        self.board = read_board(settings, figures)
        self._chip = f"{settings.family}-{macs}"
        self._timeout_seconds = settings.timeout_seconds

    def compile(self, content: bytes, **options: Any) -> Compilation:
        # The reader of TFLite files is slow to import, and most servers never compile.
        from accelerator_server.backends.vela.job import CONFIG_FILE, CompileJob

        job = CompileJob(
            arguments=self._arguments(CONFIG_FILE if self.board.config else ARM_CONFIG, options),
            config=self.board.config,
            timeout_seconds=self._timeout_seconds,
            abandoned=options.get("abandoned"),
        )
        compilation = cached_compilation(
            job.compile,
            content,
            folder_name="vela",
            settings=(self.name, job.arguments, job.config),
            figures_only=bool(options.get("figures_only")),
        )
        return replace(
            compilation,
            sram_is_cache=self.board.sram_is_cache,
            constants_in_sram=self.board.constants_in_sram,
        )

    def _arguments(self, config: str, options: Mapping[str, Any]) -> tuple[str, ...]:
        arguments = [
            f"--accelerator-config={self._chip}",
            f"--config={config}",
            f"--system-config={self.board.system_config}",
            f"--memory-mode={self.board.memory_mode}",
        ]
        if options.get("least_sram"):
            arguments.append("--optimise=Size")
        if limit := options.get("sram_bytes"):
            arguments.append(f"--arena-cache-size={min(int(limit), _LARGEST_ARENA)}")
        return tuple(arguments)
