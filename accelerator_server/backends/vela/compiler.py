"""Vela for one chip on one board, with a cache of its answers.

The answers are kept in the user's cache folder, under `npu-delegate/vela`, by the hash of the file,
the options and the versions. They hold figures and reasons, and never a model or its compiled file.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import platformdirs

from accelerator_server.backends.vela.board import PACKAGE, read_board
from accelerator_server.backends.vela.settings import ARM_CONFIG, VelaSettings
from delegate.cache_folder import CacheFolder
from delegate.device.protocol import Compilation
from delegate.errors import DeviceError, ModelError, ResultCode
from delegate.version import VERSION

_FORMAT_VERSION = 3
_LARGEST_ARENA = 2**32
"""All that an Ethos-U55 can address. Vela refuses a limit above that."""


@dataclass(frozen=True)
class _CachedAnswer:
    compilation: Compilation | None = None
    failure: str = ""
    at_fault: tuple[int, ...] = ()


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
        question = (_FORMAT_VERSION, VERSION, self.name, job.arguments, job.config)
        key = hashlib.sha256(hashlib.sha256(content).digest() + repr(question).encode()).hexdigest()
        cache = _cache()
        if cached := cache.read(key, _CachedAnswer):
            if cached.compilation is None:
                raise DeviceError(ResultCode.OP_FAILED, cached.failure, operations=cached.at_fault)
            if options.get("figures_only"):
                return cached.compilation
        try:
            compilation = job.compile(content)
        except ModelError as error:
            raise DeviceError(ResultCode.BAD_DATA, f"the file to compile: {error}") from None
        except DeviceError as error:
            if error.operations:  # bisection has seen it fail again
                cache.write(key, _CachedAnswer(None, error.message, tuple(error.operations)))
            raise
        compilation = replace(
            compilation,
            sram_is_cache=self.board.sram_is_cache,
            constants_in_sram=self.board.constants_in_sram,
        )
        figures = replace(compilation, content=b"")
        cache.write(key, _CachedAnswer(figures))
        cache.evict()
        return figures if options.get("figures_only") else compilation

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


def _cache() -> CacheFolder:
    ours = platformdirs.user_cache_path("npu-delegate")
    with suppress(OSError):
        ours.mkdir(mode=0o700, parents=True)  # reasons name the tensors of users' models
    return CacheFolder(ours / "vela")
