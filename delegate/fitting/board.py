"""What a board allows, and what a file takes of it by the device's compiler.

Flash is the whole compiled file. SRAM is the runtime's arena, with the compiled file if that lies
in SRAM too. Where the arena is in DRAM, it is the chip's cache. Latency is for the device and its
host together.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from delegate.device.protocol import Compilation, DeviceInfo
from delegate.errors import ConfigError
from delegate.firmware.memory import choice_within, memory_needs
from delegate.fitting.summary import PlacedModel
from delegate.graph.graph import SramChoice
from delegate.text import duration, printable, quoted, size


class NotCompiledError(Exception):
    """A file has no figures. The verdict on it says why."""


@dataclass(frozen=True, kw_only=True)
class BoardUse:
    flash_bytes: int
    sram_bytes: int
    cycles: int | None
    seconds: float | None
    """None if the device has no figures, or if they leave some of the time out."""
    choice: SramChoice
    """The compiler's options that give these."""
    compilation: Compilation = field(repr=False)

    @classmethod
    def of(cls, placed: PlacedModel, choice: SramChoice) -> "BoardUse | None":
        """None if the file does not compile."""
        if not (placed.compiled and placed.is_compiled):
            return None
        compilation, estimate = placed.compiled.compilation, placed.estimate
        needs = memory_needs(compilation)
        return cls(
            flash_bytes=max(needs.flash_bytes, compilation.flash_bytes),
            sram_bytes=needs.sram_bytes,
            cycles=estimate.total_cycles,
            seconds=None if estimate.holes or estimate.obstacles else estimate.total_seconds,
            choice=choice,
            compilation=compilation,
        )


@dataclass(frozen=True)
class BoardBudget:
    flash: int | None = None
    sram: int | None = None
    max_latency: float | None = None
    """In seconds."""

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            is_number = isinstance(limit, int | float) and not isinstance(limit, bool)
            if limit is not None and not (is_number and 0 < limit < 2**48):
                unit = "seconds" if name == "max_latency" else "a number of bytes"
                raise ConfigError(f"{name}: expected {unit} above 0, but got {quoted(limit)}")

    @property
    def is_set(self) -> bool:
        return self != BoardBudget()

    def check_device(self, info: DeviceInfo) -> None:
        name = printable(info.name)
        if self.is_set and not info.compiler:
            raise ConfigError(
                f"a compiler judges the budgets of flash, SRAM and latency, and {name} has none"
            )
        if self.sram and info.file_format == "onnx":
            raise ConfigError(f"sram cannot be checked, as a file for {name} has no figure for it")
        if self.max_latency and not info.timing:
            raise ConfigError(f"max_latency cannot be checked, as {name} has no cost figures")

    def flash_load(self, taken: BoardUse) -> float:
        """The share of the budget that is taken. So are the other loads."""
        return taken.flash_bytes / self.flash if self.flash else 0

    def sram_load(self, taken: BoardUse) -> float:
        return taken.sram_bytes / self.sram if self.sram else 0

    def time_load(self, taken: BoardUse) -> float:
        if not self.max_latency:
            return 0
        return math.inf if taken.seconds is None else taken.seconds / self.max_latency

    def load(self, taken: BoardUse) -> float:
        return max(self.flash_load(taken), self.sram_load(taken), self.time_load(taken))

    def overruns(self, taken: BoardUse) -> Iterator[str]:
        if self.flash and self.flash_load(taken) > 1:
            yield _bytes_over(taken.flash_bytes, self.flash, "flash")
        if self.sram and self.sram_load(taken) > 1:
            yield _bytes_over(taken.sram_bytes, self.sram, "SRAM")
        if self.max_latency and taken.seconds is None:
            yield "a time that is not known, for which `delegate estimate` gives the reason"
        elif self.max_latency and taken.seconds and taken.seconds > self.max_latency:
            yield f"{duration(taken.seconds)}, not {duration(self.max_latency)}"


def _bytes_over(taken: int, limit: int, memory: str) -> str:
    if size(taken) == size(int(limit)):
        return f"{taken:,} bytes of {memory}, not {limit:,.0f}"
    return f"{size(taken)} of {memory}, not {size(int(limit))}"


class OptionChooser:
    """Finds the compiler's options for the fastest file within the SRAM, or else for the least."""

    def __init__(self, sram: int | None) -> None:
        self._sram = sram
        self._reserved = 0
        """What the files so far have needed beside the compiler's plan."""

    def footprint(self, placed_with: Callable[[SramChoice], PlacedModel]) -> BoardUse:
        @cache
        def attempt(choice: SramChoice) -> BoardUse:
            if taken := BoardUse.of(placed_with(choice), choice):
                return taken
            raise NotCompiledError

        if not self._sram:
            return attempt(SramChoice())
        choice = choice_within(
            int(self._sram), lambda each: attempt(each).compilation, self._reserved
        )
        taken = attempt(choice)
        if not taken.compilation.constants_in_sram:  # those differ from file to file
            self._reserved = taken.sram_bytes - taken.compilation.sram_bytes
        return taken
