"""Reads what one run of Vela has written: its summary, its tables of passes, and its log."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from delegate.device.protocol import Cost
from delegate.formats.tflite.flatbuffer import unpack

_Row = dict[str, str]

_ON_THE_HOST = "Passthrough"
_NPU_OPERATOR = b"ethos-u"
_CONSTANTS_INPUT = 1
"""Of an `ethos-u` operator. The first is its command stream."""
_TRAFFIC = re.compile(r"(?!shram|lutram)\w+(Lut|FeatureMap|Weights|Scales)_(read|write)", re.I)
_REFUSAL = re.compile(
    r"^Warning \(supported operators\) operator: \w+, ofm: '(?P<output>.*)'\n"
    r"Reason: (?P<reason>.+(\n(?!Warning).+)?)",
    re.MULTILINE,
)


@dataclass(frozen=True, kw_only=True)
class VelaOutput:
    content: bytes
    cycles: int
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    costs: dict[int, Cost]
    """By operator. Vela keeps this and `on_host` only for the last graph that it compiles."""
    on_host: set[int]
    reasons: dict[bytes, str]
    """By the name of an operator's output."""


def read_output(folder: Path, log: str) -> VelaOutput:
    content = next(folder.glob("*_vela.tflite")).read_bytes()
    (summary,) = csv.DictReader(next(folder.glob("*_summary_*.csv")).read_text().splitlines())
    tables = _tables(next(folder.glob("*_debug.xml")))
    passes = defaultdict(list)
    for operator, row in _passes(tables):
        passes[operator].append(row)
    reasons = {}
    for refusal in _REFUSAL.finditer(log):
        reasons[refusal["output"].encode()] = ". ".join(refusal["reason"].splitlines())
    return VelaOutput(
        content=content,
        cycles=round(float(summary["cycles_total"])),
        sram_bytes=round(1024 * float(summary["sram_memory_used"])),
        flash_bytes=_constant_bytes(content),
        dram_bytes=round(1024 * float(summary["dram_memory_used"])),
        costs={operator: _cost(rows) for operator, rows in passes.items()},
        on_host={
            operator
            for operator, rows in passes.items()
            if any(row["operator"] == _ON_THE_HOST for row in rows)
        },
        reasons=reasons,
    )


def _tables(path: Path) -> dict[str, list[_Row]]:
    return {
        table.attrib["name"]: list(csv.DictReader((table.text or "").strip().splitlines()))
        for table in ElementTree.parse(path).iter("table")
    }


def _passes(tables: dict[str, list[_Row]]) -> Iterator[tuple[int, _Row]]:
    """Each pass of the chip, with the number of the operator that it works for."""
    from_the_file = (row for row in tables.get("source", ()) if row["ext_key"].isdigit())
    operators = {row["id"]: number for number, row in enumerate(from_the_file)}
    traffic = {row["id"]: _bytes_moved(row) for row in tables.get("perf_debug", ())}
    rows = tables.get("perf", [])
    owners = [operators.get(row["source_id"]) for row in rows]
    # A pass that Vela has added, such as a copy, counts for the operator before it.
    owner = next((each for each in owners if each is not None), 0)
    for own, row in zip(owners, rows, strict=True):
        owner = owner if own is None else own
        yield owner, row | {"bytes": str(traffic.get(row["id"], 0))}


def _bytes_moved(row: _Row) -> int:
    return sum(int(count or 0) for column, count in row.items() if _TRAFFIC.fullmatch(column))


def _cost(passes: Sequence[_Row]) -> Cost:
    cycles: Counter[str] = Counter()
    for row in passes:
        waits_for = "memory" if int(row["op_cycles"]) > int(row["npu_cycles"]) else "compute"
        cycles[waits_for] += int(row["op_cycles"])
    is_memory_bound = cycles["memory"] > cycles["compute"]
    return Cost(
        compute_cycles=cycles["compute"] if is_memory_bound else cycles.total(),
        memory_cycles=cycles.total() if is_memory_bound else cycles["memory"],
        macs=sum(int(row["mac_count"]) for row in passes),
        memory_bytes=sum(int(row["bytes"]) for row in passes),
        sram_bytes=max(int(row["staging_usage"]) for row in passes),
    )


def _constant_bytes(compiled: bytes) -> int:
    """The summary has no such figure where constants share the DRAM with other tensors.

    Each graph's block of constants holds those of the graphs before it too.
    """
    model = unpack(compiled)
    sizes = [0]
    for graph in model.subgraphs or ():
        for operator in graph.operators or ():
            if model.operatorCodes[operator.opcodeIndex].customCode == _NPU_OPERATOR:
                tensor = graph.tensors[operator.inputs[_CONSTANTS_INPUT]]
                data = model.buffers[tensor.buffer].data
                sizes.append(0 if data is None else len(data))
    return max(sizes)
