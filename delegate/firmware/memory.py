"""What a compiled file needs in each of a board's memories, and compiling within an SRAM limit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from delegate.device.protocol import Compilation
from delegate.graph.graph import SramChoice
from delegate.planner.toolchain.compiling import CompiledModel

_MOST_LIMITS = 3


@dataclass(frozen=True, kw_only=True)
class MemoryNeeds:
    flash_bytes: int
    """The whole file, which is stored there even if it is copied elsewhere to run."""
    sram_bytes: int
    dram_bytes: int
    model_region: Literal["flash", "sram", "dram"]
    """Where the compiler expects the file as it runs."""
    arena_region: Literal["sram", "dram"]


def memory_needs(compilation: Compilation) -> MemoryNeeds:
    file_bytes = compilation.file_bytes or len(compilation.content)
    arena_bytes = compilation.arena_bytes or compilation.working_bytes
    model_region: Literal["flash", "sram", "dram"] = "flash"
    if compilation.constants_in_sram:
        model_region = "sram"
    elif compilation.dram_bytes:
        model_region = "dram"
    is_cached = compilation.sram_is_cache
    used = {"flash": 0, "sram": compilation.sram_bytes if is_cached else 0, "dram": 0}
    used["dram" if is_cached else "sram"] += arena_bytes
    used[model_region] += file_bytes
    return MemoryNeeds(
        flash_bytes=file_bytes,
        sram_bytes=used["sram"],
        dram_bytes=used["dram"],
        model_region=model_region,
        arena_region="dram" if is_cached else "sram",
    )


def choice_within(
    sram: int, compile_with: Callable[[SramChoice], Compilation], reserved: int = 0
) -> SramChoice:
    """For the fastest file whose firmware needs at most `sram`, or else the one that needs least.

    The compiler counts only its tensors. `reserved` is a guess at the rest.
    """
    needs: dict[SramChoice, int] = {}
    for _ in range(_MOST_LIMITS):
        limit = max(sram - reserved, 1)
        compilation = compile_with(choice := SramChoice(sram_bytes=limit))
        needs[choice] = memory_needs(compilation).sram_bytes
        if needs[choice] <= sram:
            return choice
        if compilation.sram_bytes > limit:
            break
        reserved = needs[choice] - compilation.sram_bytes
    least = SramChoice(least_sram=True)
    needs[least] = memory_needs(compile_with(least)).sram_bytes
    return min(needs, key=needs.__getitem__)


def compiled_within(compiled: CompiledModel, sram: int | None) -> Compilation:
    @cache
    def compile_with(choice: SramChoice) -> Compilation:
        return compiled.compile(figures_only=False, **choice.as_options())

    return compile_with(SramChoice() if sram is None else choice_within(sram, compile_with))
