"""Reads the board that Vela is to compile for from its config files, and edits it for a profile."""

import configparser
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from accelerator_server.backends.vela.settings import ARM_CONFIG, VelaSettings
from accelerator_server.profiles.names import canonical_name
from accelerator_server.tomlfile import naming, read_text
from delegate.errors import ConfigError
from delegate.text import listed, printable, quoted

PACKAGE = "ethos-u-vela"
_SYSTEM, _MODE = "System_Config.", "Memory_Mode."
_PORT_BYTES = {"ethos-u55": 8, "ethos-u65": 16, "ethos-u85": 16}
"""What one port to memory moves in a cycle, if that memory is at the chip's clock."""

_FRONT_END_KEYS = ("core_clock", "arena_cache_size")
_MOST_INHERITANCE = 16

_Sections = dict[str, dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class Board:
    system_config: str
    memory_mode: str
    config: str
    """The text of a config file with both sections. It is empty where Arm's own will do."""
    clock_hz: float
    sram_is_cache: bool
    constants_in_sram: bool


def read_board(settings: VelaSettings, figures: Mapping[str, float]) -> Board:
    """`figures` are the keys of `[cost]` that replace the config's values."""
    arm_path = metadata.distribution(PACKAGE).locate_file(f"ethosu/config_files/{ARM_CONFIG}")
    is_arms = settings.config == ARM_CONFIG
    with naming(settings.config):
        own = {} if is_arms else _sections(Path(settings.config))
        sections = _sections(Path(str(arm_path))) | own
        system_name = _section_name(sections, _SYSTEM, "system_config", settings.system_config)
        mode_name = _section_name(sections, _MODE, "memory_mode", settings.memory_mode)
        if not is_arms and own.keys().isdisjoint([_SYSTEM + system_name, _MODE + mode_name]):
            found = listed(map(quoted, own), "and") if own else "no section"
            raise ConfigError(f"system_config and memory_mode name nothing in it. It has {found}")
        system = _inherited(sections, _SYSTEM + system_name)
        mode = _inherited(sections, _MODE + mode_name)
        as_read = dict(system), dict(mode)
        _apply(figures, system, mode, _PORT_BYTES[settings.family])
        others = {name: keys for name, keys in own.items() if not name.startswith((_SYSTEM, _MODE))}
        edited = {_SYSTEM + system_name: system, _MODE + mode_name: mode, **others}
        return Board(
            system_config=system_name,
            memory_mode=mode_name,
            config="" if is_arms and (system, mode) == as_read else _text(edited),
            clock_hz=_positive(system, "core_clock"),
            sram_is_cache=_memory(system, mode, "arena") != _memory(system, mode, "cache"),
            constants_in_sram=_memory(system, mode, "const") == _memory(system, mode, "cache"),
        )


def _parser() -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    parser.optionxform = str  # type: ignore[assignment, method-assign]  # Vela heeds a key's case
    return parser


def _sections(path: Path) -> _Sections:
    parser = _parser()
    try:
        parser.read_string(read_text(path), path.name)
    except configparser.Error as error:
        problem = printable(" ".join(str(error).split()))
        raise ConfigError(f"it is not a valid .ini file: {problem}") from None
    return {name: dict(parser[name]) for name in parser.sections()}


def _text(sections: _Sections) -> str:
    parser, text = _parser(), io.StringIO()
    parser.read_dict(sections)
    parser.write(text, space_around_delimiters=False)
    return text.getvalue()


def _section_name(sections: _Sections, prefix: str, key: str, given: str) -> str:
    names = [name.removeprefix(prefix) for name in sections if name.startswith(prefix)]
    return canonical_name(key, "section", given.removeprefix(prefix), names)


def _inherited(sections: _Sections, name: str, children: tuple[str, ...] = ()) -> dict[str, str]:
    """The section's keys, with those of the sections that it inherits from.

    Vela's compiler reads a section from the top, so an `inherit` replaces the keys above it. Its
    front end, which reads two of the keys, lets them stand.
    """
    if name in children:
        raise ConfigError(f"{quoted(name)} inherits from itself")
    if len(children) > _MOST_INHERITANCE:
        raise ConfigError(f"inherit goes more than {_MOST_INHERITANCE} deep")
    keys: dict[str, str] = {}
    for key, value in sections[name].items():
        if key == "inherit":
            parent = canonical_name(f"[{printable(name)}] inherit", "section", value, sections)
            keys |= _inherited(sections, parent, (*children, name))
        else:
            keys[key] = value
    return keys | {key: sections[name][key] for key in _FRONT_END_KEYS if key in sections[name]}


def _apply(
    figures: Mapping[str, float], system: dict[str, str], mode: dict[str, str], port_bytes: int
) -> None:
    memories = {"sram_bytes_per_cycle": _memory(system, mode, "cache")}
    if _memory(system, mode, "const") not in memories.values():  # else the board uses no flash
        memories["flash_bytes_per_cycle"] = _memory(system, mode, "const")
    for key, memory in memories.items():
        if key in figures:
            ports_key = f"{memory}_ports_used"
            ports = _positive(system, ports_key) if ports_key in system else 1
            system[f"{memory}_clock_scale"] = f"{figures[key] / (port_bytes * ports):.12f}"
    if "clock_hz" in figures:
        system["core_clock"] = f"{figures['clock_hz']:.12g}"
    if "sram_cache_bytes" in figures:
        mode["arena_cache_size"] = str(int(figures["sram_cache_bytes"]))


def _memory(system: Mapping[str, str], mode: Mapping[str, str], use: str) -> str:
    """Such as "Sram": the memory that holds the "const", the "arena" or the "cache"."""
    port = _required(mode, f"{use}_mem_area")
    return _required(system, f"{port.lower()}_port")


def _required(keys: Mapping[str, str], key: str) -> str:
    if key not in keys:
        raise ConfigError(f"the chosen sections have no {printable(key)}")
    return keys[key]


def _positive(keys: Mapping[str, str], key: str) -> float:
    text = _required(keys, key)
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise ConfigError(f"{key} is {quoted(text)}, not a number above 0")
