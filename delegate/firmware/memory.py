"""What a compiled file needs in each of a board's memories, and compiling within an SRAM limit."""

from dataclasses import dataclass
from typing import Literal

from delegate.device.protocol import Compilation
from delegate.planner.toolchain.compiling import CompiledModel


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


def compiled_within(compiled: CompiledModel, sram: int | None) -> Compilation:
    """The fastest file whose firmware needs at most `sram`, or else the one that needs least."""
    if sram is None:
        return compiled.compile(figures_only=False)

    def need(compilation: Compilation) -> int:
        return memory_needs(compilation).sram_bytes

    tried = [compiled.compile(figures_only=False, sram_bytes=sram)]
    room = sram - (need(tried[0]) - tried[0].sram_bytes)  # the compiler counts only its tensors
    if need(tried[0]) > sram and 0 < room < sram:
        tried.append(compiled.compile(figures_only=False, sram_bytes=room))
    if need(tried[-1]) > sram:
        tried.append(compiled.compile(figures_only=False, least_sram=True))
    return min(tried, key=need)
