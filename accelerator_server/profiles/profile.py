"""Device profiles: TOML files that say what a simulated device can do.

- `name`, `description` (default: the file's name, and none). Not inherited.
- `format_version` (default: 1). The present one is 2. Version 1 had more keys in `[cost]`, which
  tuned an imitation of Vela. They now have no effect, as `delegate devices` says.
- `extends` (default: none). A built-in name, or a path from this file's folder. A key given here
  replaces the inherited one; `rules`, `cost` and `vela` merge by name.
- `only`, `also`, `without` (default: all ops). The ops; ops added to those; ops then removed. An op
  with parts goes too if one of those is removed or has a rule, unless `only` or `also` names it.
- `dtypes` (default: all). Element types, including those of weights and biases, but not of constant
  parameters.
- `variable_dtypes` (default: none). The types of the variables that the chip itself keeps.
- `signedness` (default: from `dtypes`). `"signed"`, `"unsigned"` or `"any"`, for 8-bit tensors with
  one scale. Per-channel weights are exempt.
- `signedness16` (default: from `dtypes`). The same, for 16-bit tensors.
- `min_rank`, `max_rank` (default: 0, no limit). For every tensor but constant parameters.
- `broadcast`, `equal_ranks` (default: true, false). Whether elementwise ops broadcast, and whether
  their inputs need one rank.
- `dynamic_shapes` (default: true). If false, the device is asked and prepared for each shape.
- `max_working_bytes`, `max_constant_bytes` (default: no limit). For each partition. One that does
  not fit is split.
- `max_partitions`, `prefix_only` (default: no limit, false). With `prefix_only`, nothing after the
  first refused node is delegated.
- `lowerings` (default: all but those that must be named). The lowerings that the chip's toolchain
  would apply.
- `float_precision` (default: `"float32"`). Or `"float16"`.
- `rounding` (default: `"reference"`). LiteRT's rule for each op; or `"single"`, `"double"`,
  `"ethos-u"`.
- `tolerance` (default: exact). The chip's own, as a table of `steps`, `wide_steps` and `relative`.
  Checks allow for it, and the simulator's results stay the same.
- `file_format` (default: `"tflite"`). Or `"onnx"`: what the chip's toolchain takes.
- `host_kernels` (default: `"any"`). What the runtime has that gets the other nodes:
  `"tflite-micro"`, or the path of a profile. `fit` leaves only those to the CPU.
- `[rules.NAME]` (default: none). A rule.
- `[cost]` (default: none). The figures for estimates.
- `[vela]` (default: none). Makes Vela the device's compiler. `vela = false` drops an inherited one.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from accelerator_server.backends.vela.settings import ARM_CONFIG, VelaSettings
from accelerator_server.cost.figures import CostFigures
from accelerator_server.profiles.migration import FORMAT_VERSION, migrated
from accelerator_server.profiles.names import canonical_name, canonical_ops
from accelerator_server.profiles.rule_tables import parse_rule
from accelerator_server.tomlfile import naming, read_toml
from delegate import extensions
from delegate.device.protocol import (
    LOWERINGS,
    DeviceTolerance,
    FileFormat,
    FloatPrecision,
    Rounding,
    Signedness,
)
from delegate.device.tolerance import tolerance_problem
from delegate.errors import ConfigError
from delegate.extras import RUNTIMES
from delegate.ir.tensors import DTYPES
from delegate.ops import OPS
from delegate.text import printable, quoted, suggestion

MAX_EXTENDS = 16

_FOLDER = Path(__file__).parent
_BUILT_IN = {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}
_HOSTS = {path.stem: path for path in sorted(_FOLDER.glob("hosts/*.toml"))}
_NAMES: dict[str, tuple[str, Collection[str]]] = {
    "dtypes": ("type", DTYPES),
    "variable_dtypes": ("type", DTYPES),
    "lowerings": ("lowering", LOWERINGS),
}
_CHOICES = {
    "signedness": Signedness,
    "signedness16": Signedness,
    "float_precision": FloatPrecision,
    "rounding": Rounding,
    "file_format": FileFormat,
}
_Table = TypeVar("_Table", bound=msgspec.Struct)
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """A profile's keys. Once loaded, it has absorbed what it extends, and `only` is all its ops."""

    format_version: int = FORMAT_VERSION
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str = ""
    extends: str | None = None
    only: frozenset[str] = msgspec.field(default_factory=lambda: frozenset(OPS))
    also: frozenset[str] = frozenset()
    without: frozenset[str] = frozenset()
    dtypes: frozenset[str] = frozenset(DTYPES)
    variable_dtypes: frozenset[str] = frozenset()
    signedness: Signedness | None = None
    signedness16: Signedness | None = None
    min_rank: _Count = 0
    max_rank: _Count | None = None
    equal_ranks: bool = False
    dynamic_shapes: bool = True
    broadcast: bool = True
    max_working_bytes: _Count | None = None
    max_constant_bytes: _Count | None = None
    max_partitions: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None
    prefix_only: bool = False
    lowerings: frozenset[str] | None = None
    float_precision: FloatPrecision = "float32"
    rounding: Rounding = "reference"
    tolerance: DeviceTolerance = DeviceTolerance()
    file_format: FileFormat = "tflite"
    rules: dict[str, Any] = {}
    """Each is a LimitRule, once loaded."""
    host_kernels: str = "any"
    """A path, once loaded, unless it is "any"."""
    cost: CostFigures | None = None
    vela: VelaSettings | None = None
    users_figures: frozenset[str] = frozenset()
    """The keys of `cost` that do not come from a built-in profile."""
    retired_keys: frozenset[str] = frozenset()
    """Those that an earlier format had in `cost`, and that the files gave."""

    @property
    def signedness_trait(self) -> Signedness:
        """The key if it is given, or else what `dtypes` implies."""
        return self.signedness or self._implied_signedness(8)

    @property
    def signedness16_trait(self) -> Signedness:
        return self.signedness16 or self._implied_signedness(16)

    def _implied_signedness(self, bits: int) -> Signedness:
        has_signed = f"int{bits}" in self.dtypes
        if has_signed == (f"uint{bits}" in self.dtypes):
            return "any"
        return "signed" if has_signed else "unsigned"


KEYS = [key for key in Profile.__struct_fields__ if key not in ("users_figures", "retired_keys")]
"""Those that a file may give."""


def built_in_names() -> list[str]:
    return list(_named())


def _named() -> dict[str, Path]:
    extensions.load()
    if clashes := _BUILT_IN.keys() & {*extensions.PROFILES, *extensions.DEVICES}:
        name = min(clashes)
        raise ConfigError(f"an extension adds a device called {name}, which is a built-in one")
    return _BUILT_IN | extensions.PROFILES


def load_profile(spec: str | os.PathLike[str]) -> Profile:
    """The built-in profile of that name, or the one in that file."""
    return _load(_locate(os.fspath(spec)), 0)


def _locate(spec: str) -> Path:
    if spec.lower() in (named := _named()):
        return named[spec.lower()]
    if spec.lower().endswith(".toml"):
        return Path(spec)
    raise ConfigError(
        f"there is no device {quoted(spec)}; give a built-in one"
        f" ({', '.join([*named, *RUNTIMES, *extensions.DEVICES])}), a profile's path"
        f" ending in .toml, or a server's address as grpc://HOST:PORT"
        f"{suggestion(spec, [*named, *RUNTIMES])}"
    )


def _load(path: Path, depth: int) -> Profile:
    with naming(path):
        if not (given := read_toml(path)):
            raise ConfigError('it has no keys; begin with extends = "reference"')
        given, retired = migrated(given)
        keys = {"name": printable(path.stem), "description": "", **_with_canonical_names(given)}
        cost, vela = keys.pop("cost", {}), keys.pop("vela", {})
        if isinstance(keys.get("host_kernels"), str):
            keys["host_kernels"] = _host(keys["host_kernels"], path.parent)
        own = _convert(keys, Profile)
        if problem := tolerance_problem(own.tolerance):
            raise ConfigError(problem)
        if depth == MAX_EXTENDS:
            raise ConfigError(f"extends goes more than {MAX_EXTENDS} deep, or in a circle")
        parent = None if own.extends is None else _parent(own.extends, path.parent)
    base = Profile(name=own.name) if parent is None else _load(parent, depth + 1)
    merged = msgspec.structs.replace(base, **{key: getattr(own, key) for key in keys})
    with naming(path):
        if merged.max_rank is not None and merged.min_rank > merged.max_rank:
            raise ConfigError(f"min_rank {merged.min_rank} is above max_rank {merged.max_rank}")
        rules = _merged_rules(base.rules, own.rules)
        asked = own.also | (own.only if "only" in keys else frozenset())
        limited = own.without.union(
            *(rule.ops for name, rule in rules.items() if rule is not base.rules.get(name))
        )
        # An op goes if one of its parts is limited. Otherwise the products inside an ATTENTION
        # would escape a limit on BATCH_MATMUL.
        bypasses = {name for name, op in OPS.items() if limited.intersection(op.parts)} - asked
        figures = _merged_table("cost", CostFigures, base.cost, cost)
        users_figures = set() if path.parent == _FOLDER else {key.lower() for key in cost}
        settings = _merged_vela(base.vela, vela, path.parent)
        if settings and merged.file_format != "tflite":
            raise ConfigError('Vela takes only file_format = "tflite"; drop it with vela = false')
        return msgspec.structs.replace(
            merged,
            only=(merged.only | own.also) - own.without - bypasses,
            also=frozenset(),
            without=frozenset(),
            rules=rules,
            cost=figures,
            vela=settings,
            users_figures=base.users_figures | users_figures,
            retired_keys=base.retired_keys.union(retired),
        )


def _merged_rules(inherited: dict[str, Any], tables: dict[str, Any]) -> dict[str, Any]:
    """A rule replaces the inherited one of its name, and `false` drops that."""
    rules = dict(inherited)
    for name, table in _lower_cased("rules", tables).items():
        if table is False:
            del rules[canonical_name("rules", "inherited rule", name, inherited)]
        else:
            rules[name] = parse_rule(name, table)
    return rules


def _merged_table(
    name: str, kind: type[_Table], inherited: _Table | None, table: Any
) -> _Table | None:
    if not isinstance(table, dict):
        raise ConfigError(f"{name}: expected a table")
    if not table:
        return inherited
    keys = msgspec.structs.asdict(inherited) if inherited else {}
    for key, value in _lower_cased(name, table).items():
        keys[canonical_name(name, "key", key, kind.__struct_fields__)] = value
    return _convert(keys, kind, f"{name}: ")


def _merged_vela(inherited: VelaSettings | None, table: Any, folder: Path) -> VelaSettings | None:
    if table is False:
        return None
    settings = _merged_table("vela", VelaSettings, inherited, table)
    if settings is None or settings.config == ARM_CONFIG:
        return settings
    # An inherited path is absolute already.
    return msgspec.structs.replace(settings, config=str(folder.absolute() / settings.config))


def _host(spec: str, folder: Path) -> str:
    if spec.lower().endswith(".toml"):
        return str(folder.absolute() / spec)
    name = canonical_name("host_kernels", "host", spec, ["any", *_HOSTS])
    return str(_HOSTS.get(name, name))


def _parent(spec: str, folder: Path) -> Path:
    path = _named().get(spec.lower(), folder / spec)
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise ConfigError(
            f"extends: {quoted(spec)} is neither a built-in profile ({', '.join(_BUILT_IN)}) nor a"
            f" file, counting from this one's folder{suggestion(spec, _BUILT_IN)}"
        )
    return path


def _lower_cased(where: str, table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise ConfigError(f"{where}: {quoted(key)} is given twice, in two letter cases")
        lowered[key.lower()] = value
    return lowered


def _with_canonical_names(given: dict[str, Any]) -> dict[str, Any]:
    """With keys and names in their own letter case. `_convert` reports wrong types."""
    for key in _lower_cased("keys", given):
        for table, kind in (("cost", CostFigures), ("vela", VelaSettings)):
            if key in kind.__struct_fields__:
                raise ConfigError(f"the key {quoted(key)} belongs in the [{table}] table")
    keys = {canonical_name("", "key", key, KEYS): given[key] for key in given}
    for key in ("only", "also", "without"):
        if isinstance(keys.get(key), list):
            keys[key] = canonical_ops(key, keys[key])
    for key, (noun, known) in _NAMES.items():
        if isinstance(keys.get(key), list):
            keys[key] = [
                canonical_name(key, noun, name, known) if isinstance(name, str) else name
                for name in keys[key]
            ]
    for key, choices in _CHOICES.items():
        if isinstance(keys.get(key), str):
            keys[key] = canonical_name(key, "value", keys[key], get_args(choices))
    if isinstance(keys.get("tolerance"), dict):
        known = list(vars(DeviceTolerance()))
        keys["tolerance"] = {
            canonical_name("tolerance", "key", key, known): value
            for key, value in _lower_cased("tolerance", keys["tolerance"]).items()
        }
    return keys


def _convert(keys: dict[str, Any], kind: type[_Table], where: str = "") -> _Table:
    try:
        return msgspec.convert(keys, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(where + str(error).replace("$.", "")) from None
