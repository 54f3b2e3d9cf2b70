"""`manifest.json`, which `--json` prints too. It has no path and no time.

| Key | Value |
|---|---|
| `format`, `format_version` | "npu-delegate firmware" and 1 |
| `name`, `device`, `versions` | `versions` has ours and the compiler's |
| `options` | With these, the compiler's own command gives the same file when run in the folder |
| `source` | The `sha256` of the model's file, and `tflite_sha256` of its TFLite form |
| `files` | The `bytes` and `sha256` of each other file |
| `sha256` | Of the other keys, as JSON with sorted keys, by which an edit is seen |
| `model_bytes`, `arena_bytes` | The arena is null if the device does not use TFLite Micro |
| `memory` | `flash_bytes`, `sram_bytes` and `dram_bytes`; `model_region` and `arena_region` |
| `cycles`, `latency_seconds` | The compiler's estimate, without the host's nodes, or null |
| `inputs`, `outputs`, `pixel_scaling` | What the header says, and each tensor's `macro` |
| `ops`, `missing_ops` | The resolver's, and those of them that TFLite Micro lacks |
| `self_test` | Its `seed`, null for your own input, and each output's tolerance |
| `op_map` | For each operator that was compiled: its placement, cycles and original `nodes` |
| `notes`, `failures` | What the command prints. A failure is a limit that is not met |

For a chip that takes ONNX, `source` has `onnx_sha256`, of the file that the compiler got. `options`
are the execution provider's, as KEY=VALUE, with which to load the file; one that starts with
`session.` is a config entry of the session. `left_to_cpu` has each such operator's `reason` and
original `nodes`. `memory` is null, and there are no macros, `ops`, `missing_ops` or `self_test`.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from delegate.device.protocol import Compilation
from delegate.graph.graph import Node
from delegate.planner.toolchain.compiling import CompiledModel
from delegate.session.parsed import ParsedModel
from delegate.version import VERSION

FILE_NAME = "manifest.json"
FORMAT = "npu-delegate firmware"
FORMAT_VERSION = 1

_CONFIG_FILE = re.compile(r"(?:^|=)\./([\w-]+\.(?:ini|cfg|conf|toml|yaml))$", re.ASCII)


class _ListedFile(msgspec.Struct):
    sha256: str


class _Listing(msgspec.Struct):
    format: Literal["npu-delegate firmware"]
    format_version: Literal[1]
    files: dict[str, _ListedFile]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def with_manifest(files: Mapping[str, bytes], facts: Mapping[str, Any]) -> dict[str, bytes]:
    listing = {name: {"bytes": len(data), "sha256": sha256(data)} for name, data in files.items()}
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, **facts, "files": listing}
    manifest["sha256"] = _hash_of_the_rest(manifest)
    return {**files, FILE_NAME: json.dumps(manifest, indent=2).encode() + b"\n"}


def _hash_of_the_rest(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return sha256(json.dumps(rest, sort_keys=True).encode())


def is_edited(manifest: bytes) -> bool:
    """For one of ours."""
    facts = json.loads(manifest)
    return bool(facts.get("sha256") != _hash_of_the_rest(facts))


def listed_hashes(manifest: bytes) -> dict[str, str] | None:
    """By the name of each file. None if that is no manifest of ours, or a newer one."""
    try:
        listing = msgspec.convert(json.loads(manifest), _Listing)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    return {name: file.sha256 for name, file in listing.files.items()}


def origin_facts(
    name: str, parsed: ParsedModel, compiled: CompiledModel, compilation: Compilation
) -> dict[str, Any]:
    """What was compiled, for what, and by what."""
    info, original = compiled.target.info, parsed.file_content()
    compiler_input = compiled.file.model.tflite or compiled.content
    return {
        "name": name,
        "device": info.name,
        "versions": {"npu-delegate": VERSION, "compiler": info.compiler},
        "options": list(compilation.arguments),
        "source": {
            "sha256": sha256(original) if original else None,
            f"{info.file_format}_sha256": sha256(compiler_input),
        },
        "model_bytes": len(compilation.content),
    }


def config_file(compilation: Compilation) -> dict[str, bytes]:
    """By the name that the options give it. Empty if the compiler had none."""
    if not compilation.config:
        return {}
    named = filter(None, map(_CONFIG_FILE.search, compilation.arguments))
    return {next((match[1] for match in named), "compiler.cfg"): compilation.config.encode()}


def pixel_scaling(parsed: ParsedModel) -> dict[str, Any] | None:
    scaling = parsed.model.pixel_scaling
    return scaling._asdict() if scaling else None


def left_to_cpu(compiled: CompiledModel) -> list[dict[str, Any]]:
    return [
        {
            "operator": node_id,
            "op": compiled.nodes[node_id].op,
            "reason": reason.message,
            "nodes": _originals(compiled, compiled.nodes[node_id]),
        }
        for node_id, reason in compiled.left_to_host.items()
    ]


def timing_facts(compiled: CompiledModel, compilation: Compilation) -> dict[str, Any]:
    costs = [verdict.cost for verdict in compilation.verdicts if verdict.cost]
    cycles = round(sum(cost.cycles for cost in costs)) if costs else None
    timing = compiled.target.info.timing
    seconds = cycles / timing.clock_hz if cycles and timing and timing.clock_hz > 0 else None
    return {"cycles": cycles, "latency_seconds": seconds}


def op_map(compiled: CompiledModel, compilation: Compilation) -> list[dict[str, Any]]:
    return [
        {
            "operator": node.id,
            "op": node.op,
            "placement": "device" if verdict.accepted else "host",
            "cycles": round(verdict.cost.cycles) if verdict.cost else None,
            "nodes": _originals(compiled, node),
        }
        for node, verdict in zip(compiled.nodes, compilation.verdicts, strict=True)
    ]


def _originals(compiled: CompiledModel, node: Node) -> list[dict[str, Any]]:
    """A fitted file's nodes lead on to those of the model that it was made from."""
    found = {}
    for source in compiled.source_nodes([node.id]):
        for each in source.originals or [source]:
            found[each.id] = {
                "id": each.id,
                "op": each.op,
                "name": each.name,
                "module": each.module,
            }
    return list(found.values())
