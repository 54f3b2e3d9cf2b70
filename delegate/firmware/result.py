"""What `compile` returns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from delegate.files import PathName
from delegate.firmware import manifest
from delegate.firmware.folder import write_folder
from delegate.text import counted, duration, printable, size

_REGIONS = {"flash": "flash", "sram": "SRAM", "dram": "DRAM"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Firmware:
    """`str()` of it is a summary, and `to_dict()` is the manifest, which `--json` prints."""

    arena_bytes: int | None
    """None if the device does not use TFLite Micro."""
    passed: bool
    """False if it needs more than the `sram` that was given."""
    files: Mapping[str, bytes] = field(repr=False)
    """The folder's content, by name."""
    _sources: tuple[object, ...] = field(repr=False, default=())

    def save(self, path: PathName) -> None:
        """Writes the folder whole, and over nothing but an untouched earlier one."""
        write_folder(path, self.files, self._sources)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.files[manifest.FILE_NAME]))

    def __str__(self) -> str:
        facts = self.to_dict()
        memory = facts["memory"]
        on_host = sum(entry["placement"] == "host" for entry in facts["op_map"])
        where = f"{counted(on_host, 'operator')} on the host" if on_host else "nothing on the host"
        lines = [
            f"Compiled for {facts['device']} by {facts['versions']['compiler']}, with {where}.",
            f"Files: {', '.join(self.files)}",
        ]
        if memory:
            needs = (
                f"{size(memory[f'{key}_bytes'])} of {region}"
                for key, region in _REGIONS.items()
                if memory[f"{key}_bytes"]
            )
            lines.append(f"Memory: {', '.join(needs)}")
        else:
            lines.append(f"Size: {size(facts['model_bytes'])}")
            if facts["options"]:
                lines.append(f"Load it with: {' '.join(facts['options'])}")
        if self.arena_bytes:
            lines.append(
                f"Arena: {self.arena_bytes:,} bytes, in {_REGIONS[memory['arena_region']]}"
            )
        if seconds := facts["latency_seconds"]:
            without = ", without the host's operators" if on_host else ""
            lines.append(f"Time: {facts['cycles']:,} cycles, {duration(seconds)}{without}")
        lines += [f"Note: {note}" for note in facts["notes"]]
        lines += [f"FAILED: {failure}" for failure in facts["failures"]]
        return "\n".join(map(printable, lines))
