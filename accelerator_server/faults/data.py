"""What a fault is, and how one is read from keywords or from a TOML file.

`on` is the call to strike: `info`, `supported_operations`, `prepare`, `execute`, `release` or
`compile`. Names may be in any letter case. A wrong name or key raises `ConfigError` at once.

- `fail(on, code="OP_FAILED", message=)`: the call fails with that NNAPI result code. With `op=`,
  the error names those operations, so `fail("prepare", op="GREATER")` accepts an op and then
  refuses it. `plan`, `explain` and `check` meet that too, unless it has another trigger or a
  code that may pass.
- `refuse(*ops, message=)`: `supported_operations` refuses the ops. Unless there is a trigger, so
  does `prepare`.
- `delay(on, seconds)`: the call is answered late. At most a day.
- `hang(on)`: the call is not answered while its client waits; set `execute_timeout` or
  `prepare_timeout`. `info` and `release`, which a client cannot cancel, fail after 60 s.
- `drop(on)`: the caller's stream ends, and its models are freed. Other clients go on.
- `crash(on)`: the server dies during the call: every socket closes, and new connections are
  refused. `crash()` does it now.
- `miscount(by=-1)`: `supported_operations` gives `by` verdicts too many, or too few. Within ±1,000.
- `corrupt(what="values")`: `execute` flips every bit of its outputs, which no client can detect.
  `"shape"`, `"dtype"` and `"count"` make the answer malformed instead.

Each takes these triggers. With none it strikes every call; with several, all must hold.

- `call=n`: the nth call, from 1.
- `first=n`: the first n calls. Not with `call`.
- `probability=p`, `seed=`: each call with that chance. Every fault has its own generator, seeded by
  default with its position in the script, so the same calls give the same faults.
- `op="NAME"`: calls whose model has that op. Only these are counted. It is the op that the device
  is sent, after lowering.

- A fault counts calls from when it is scripted, over all clients. It can be scripted while they
  run.
- A run makes an `execute` call for each partition, and a retry is a call too. Planning may query
  several times.
- When a stream ends, the server makes a `release` call for each model left on it.
- When several faults are due on a call, delays and hangs come first. Then the first `fail`, `drop`
  or `crash` ends it. Only a call that is answered can be refused, miscounted or corrupted.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from accelerator_server.tomlfile import naming, read_toml
from delegate.errors import ConfigError, ResultCode
from delegate.ops.names import all_op_names
from delegate.text import known_name, quoted, suggestion

FORMAT_VERSION = 1
CALLS = ("info", "supported_operations", "prepare", "execute", "release", "compile")
CORRUPTIONS = ("values", "shape", "dtype", "count")

_COMMON_KEYS = ("kind", "on", "call", "first", "probability", "seed", "op")
_OWN_KEYS = {
    "fail": ("code", "message"),
    "delay": ("seconds",),
    "hang": (),
    "drop": (),
    "crash": (),
    "refuse": ("message",),
    "miscount": ("by",),
    "corrupt": ("what",),
}
_ONLY_ON = {
    "refuse": "supported_operations",
    "miscount": "supported_operations",
    "corrupt": "execute",
}
_NEEDED = {"delay": "seconds", "refuse": "op"}
_NAMES: dict[str, Collection[str]] = {
    "kind": _OWN_KEYS,
    "on": CALLS,
    "code": list(ResultCode.__members__),
    "what": CORRUPTIONS,
}
_MOST_LISTED = 20
_Count = Annotated[int, msgspec.Meta(ge=1)]


class Fault(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What goes wrong, on which call, and when. Get one from `parse_fault`, which checks it."""

    kind: str
    on: str
    code: ResultCode = ResultCode.OP_FAILED
    message: str | None = None
    seconds: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 0
    by: Annotated[int, msgspec.Meta(ge=-1000, le=1000)] = -1
    """How many verdicts too many, or if negative too few."""
    what: str = "values"

    op: str | None = None
    """Only calls whose model has this op are struck, or counted by `call` and `first`."""
    call: _Count | None = None
    first: _Count | None = None
    probability: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    seed: int | None = None

    def __str__(self) -> str:
        keys = msgspec.to_builtins(self)
        kind = keys.pop("kind")
        return f"{kind}({', '.join(f'{key}={value!r}' for key, value in keys.items())})"


def parse_fault(given: Mapping[str, Any]) -> Fault:
    """Raises ConfigError, naming the key. Names may be in any letter case."""
    keys = _normalized_keys(given, Fault.__struct_fields__)
    if "on" not in keys and isinstance(keys.get("call"), str):  # the word's other meaning
        keys["on"] = keys.pop("call")
    if "kind" not in keys:
        raise ConfigError(f"kind is missing; use one of {', '.join(_OWN_KEYS)}")
    for key, known in {**_NAMES, "op": all_op_names()}.items():
        if key in keys:
            with naming(key):
                keys[key] = canonical_name(keys[key], known)
    _check_keys(keys)
    try:
        return msgspec.convert({"on": _ONLY_ON.get(keys["kind"]), **keys}, Fault)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise ConfigError(f"{key.rstrip('`')}: {problem.replace(' | null', '')}") from None


def load_faults(path: str | os.PathLike[str]) -> tuple[Fault, ...]:
    """The faults in a file's `[[fault]]` tables. A ConfigError names the file and the key."""
    with naming(os.fspath(path)):
        document = read_toml(Path(path))
        # Before the keys are checked, since another version may have others.
        for key, version in document.items():
            if key.lower() == "format_version" and version != FORMAT_VERSION:
                found = version if isinstance(version, int) else "not a whole number"
                raise ConfigError(f"{key} is {found}, and this release reads {FORMAT_VERSION}")
        tables = _normalized_keys(document, ("format_version", "fault")).get("fault")
        if not tables or not isinstance(tables, list):
            raise ConfigError("it has no faults; begin each with [[fault]]")
        faults = []
        for number, table in enumerate(tables, 1):
            with naming(f"fault {number}"):
                if not isinstance(table, dict):
                    raise ConfigError("expected a table; begin each with [[fault]]")
                faults.append(parse_fault(table))
        return tuple(faults)


def canonical_name(word: object, known: Collection[str]) -> str:
    """The known name that `word` is, in any letter case."""
    if not isinstance(word, str):
        raise ConfigError(f"expected a name, but got {type(word).__name__}")
    if name := known_name(word.strip(), known):
        return name
    listed = f"one of {', '.join(known)}" if len(known) <= _MOST_LISTED else "a known name"
    raise ConfigError(f"{quoted(word)} is not {listed}{suggestion(word, known)}")


def _normalized_keys(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    keys = {}
    for written, value in given.items():
        with naming("unknown key"):
            key = canonical_name(written, known)
        if key in keys:
            raise ConfigError(f"{key} is given twice, in two spellings")
        if value is not None:
            keys[key] = value.item() if isinstance(value, np.generic) else value
    return keys


def _check_keys(keys: Mapping[str, Any]) -> None:
    """Refuses keys that would be ignored, or that keep the fault from ever striking."""
    kind = keys["kind"]
    for key in keys:
        if key not in (*_COMMON_KEYS, *_OWN_KEYS[kind]):
            raise ConfigError(f"{key} does not apply to {kind}")
    if (needed := _NEEDED.get(kind)) and needed not in keys:
        raise ConfigError(f"{needed} is missing, and {kind} needs it")
    if (only := _ONLY_ON.get(kind)) and keys.get("on", only) != only:
        raise ConfigError(f"on: {kind} applies to {only} alone")
    if not only and "on" not in keys:
        raise ConfigError(f"on is missing; name the call to strike, one of {', '.join(CALLS)}")
    if "op" in keys and keys.get("on") in ("info", "compile"):
        raise ConfigError(f"op does not apply to {keys['on']}, which is sent no operations")
    if "call" in keys and "first" in keys:
        raise ConfigError("call and first exclude each other")
    if "seed" in keys and "probability" not in keys:
        raise ConfigError("seed needs a probability")
    if keys.get("by") == 0:
        raise ConfigError("by: 0 would leave the count right")
