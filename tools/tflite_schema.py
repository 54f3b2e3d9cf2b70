"""Writes the layout of TFLite's flatbuffer schema as data, from the installed LiteRT.

With that file, reading and writing a model needs no LiteRT. `make generated` runs this.
"""

import inspect
import json
import re
from pathlib import Path

from ai_edge_litert import schema_py_generated as generated

TARGET = Path(__file__).parents[1] / "delegate/formats/tflite/schema.json"
_SOURCE = inspect.getsource(generated)
_CLASSES = dict(re.findall(r"(?ms)^class (\w+)\(object\):(.*?)(?=^\S)", _SOURCE + "\nend"))
_SLOT = r"def {}Add[A-Z]\w*\(builder, {}\):\s+builder\.Prepend(\w+)Slot\((\d+),"


def _members(name):
    return {k: v for k, v in vars(getattr(generated, name)).items() if not k.startswith("_")}


def _kind(table, field, hint):
    """What a field that is stored as an offset points to."""
    if hint == "Optional[str]":
        return "string"
    if hint.startswith("Union"):
        return re.search(rf"self\.{field} = (\w+)Creator", _CLASSES[f"{table}T"])[1]
    if inner := re.fullmatch(r"Optional\[(List\[)?(\w+)T\]+", hint):
        return f"[{inner[2]}]" if inner[1] else inner[2]
    reader = rf"(?is)def {field}AsNumpy.*?GetVectorAsNumpy\(flatbuffers\.number_types\.(\w+)Flags"
    return f"[{re.search(reader, _CLASSES[table])[1].lower()}]"


def _fields(table):
    """Each field's slot, name, kind and default."""
    defaults = vars(getattr(generated, f"{table}T")())
    for field, hint in re.findall(r"self\.(\w+) = \w+  # type: (.*)", _CLASSES[f"{table}T"]):
        stored, slot = re.search(_SLOT.format(table, field), _SOURCE).groups()
        kind = _kind(table, field, hint) if stored == "UOffsetTRelative" else stored.lower()
        yield [int(slot), field, kind, defaults[field]]


def layout():
    tables = {name: list(_fields(name)) for name in _CLASSES if f"{name}T" in _CLASSES}
    others = (name for name in _CLASSES if name not in tables and name[:-1] not in tables)
    return {"enums": {name: _members(name) for name in others}, "tables": tables}


if __name__ == "__main__":
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        + "\n}"
        for title, entries in layout().items()
    )
    TARGET.write_text("{\n" + ",\n".join(sections) + "\n}\n")
