"""Parses a graph's text in a child process: Khronos's parser can crash, or never end."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.nnef.container import QUANT
from delegate.formats.nnef.workarounds import with_copies, with_signs_bracketed
from delegate.text import printable, quoted

MAX_TEXT_BYTES = 2**24
MAX_OPERATIONS = 100_000
PARSER_BYTES = 2**30
PARSER_SECONDS = 3
"""Of processor time, and one more for each `_BYTES_A_SECOND` of text."""
_BYTES_A_SECOND = 100_000
_PATIENCE = 20
"""The limit in clock time, as a multiple of that in processor time. Windows has only this one."""

_EXPRESSIONS = "KHR_enable_operator_expressions"
_EXTENSIONS = ("KHR_enable_fragment_definitions", _EXPRESSIONS)
_NOT_CODE = re.compile(r"""#[^\r\n]*|'[^']*'|"[^"]*\"""")
_NAME = re.compile(r"[A-Za-z_]\w*")
_ENTRY = re.compile(r"""["'](\w+)["']\s*:""")
_CALL = re.compile(r"\s*(\w+)\s*(?:<\s*\w+\s*>\s*)?\(")
_POSITION = re.compile(r"Parse error in '(\w+)' \[(\d+):(\d+)\] (.*)")


@dataclass(frozen=True)
class Invocation:
    """An operation. An argument is a tensor's name, a literal, or a list of those."""

    op: str
    arguments: Sequence[Any]
    attributes: Mapping[str, Any]
    writes: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        return [item for item in flattened(self.arguments) if isinstance(item, str)]


@dataclass(frozen=True)
class Document:
    """A graph, with the file's own fragments replaced by their bodies."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    types: Mapping[str, str]
    quantizers: Mapping[str, dict[str, Any]]
    calls: Sequence[Invocation]
    fragments: frozenset[str]
    statements: Sequence[tuple[Sequence[str], str | None]]
    """The names that each assigns, and the fragment, if it is nothing but a call of one."""


def parse(name: str, graph: bytes, quant: bytes | None, whole: Collection[str]) -> Document:
    """`name` is what messages call the graph's file. The fragments in `whole` are not opened."""
    text, entries = _decoded(name, graph), _decoded(QUANT, quant or b"")
    document = _parsed(name, text, entries, whole)
    assigned = {tensor for names, _ in document.statements for tensor in names}
    needed = assigned.intersection([*document.outputs, *_ENTRY.findall(entries)])
    if aliases := needed - document.types.keys():
        return _parsed(name, with_copies(text, _code(text), aliases), entries, whole)
    return document


def _code(text: str) -> str:
    return _NOT_CODE.sub(lambda found: " " * len(found[0]), text)


def _parsed(name: str, text: str, entries: str, whole: Collection[str]) -> Document:
    code = _code(text)
    _check_extensions(name, code)
    if _EXPRESSIONS in code:
        text = with_signs_bracketed(text, code)
    fragments = frozenset(re.findall(r"\bfragment\s+(\w+)", code))
    request = {
        "graph": text,
        "quant": entries,
        "lowered": sorted(fragments.difference(whole)),
        "most_operations": MAX_OPERATIONS,
        "seconds": PARSER_SECONDS + (len(text) + len(entries)) // _BYTES_A_SECOND,
        "bytes": PARSER_BYTES,
    }
    answer = _ask(name, request)
    calls = [
        Invocation(op, _named(arguments), attributes, tuple(flattened(_named(results))))
        for op, arguments, attributes, results in answer.pop("calls")
    ]
    for call in calls:
        if not call.writes or not all(isinstance(result, str) for result in call.writes):
            raise ModelError(f"{name}: each result of {call.op} needs a name: [a, b] = ...")
    return Document(
        **answer, calls=calls, fragments=fragments, statements=list(_statements(code, fragments))
    )


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from flattened(item)
    else:
        yield value


def _named(value: Any) -> Any:
    if isinstance(value, list):
        return [_named(item) for item in value]
    if isinstance(value, str):
        raise UnsupportedError("tensors of strings are not supported")
    return value["tensor"] if isinstance(value, dict) else value


def _decoded(name: str, content: bytes) -> str:
    if len(content) > MAX_TEXT_BYTES:
        raise ModelError(f"{name} is above the limit of {MAX_TEXT_BYTES:,} bytes")
    if b"\0" in content:
        raise ModelError(f"{name} is not UTF-8 text; if it is UTF-16, save it as UTF-8")
    return content.decode("utf-8-sig", errors="replace")  # only comments and labels go past ASCII


def _check_extensions(name: str, code: str) -> None:
    """The parser would report a vendor's extension as a syntax error."""
    for listed in re.findall(r"\bextension\b([^;]*)", code):
        if any(word not in _EXTENSIONS for word in _NAME.findall(listed)):
            raise UnsupportedError(
                f"{name} needs the extension {quoted(' '.join(listed.split())[:200])};"
                f" only {' and '.join(_EXTENSIONS)} are supported"
            )


def _ask(name: str, request: Mapping[str, Any]) -> dict[str, Any]:
    slow = ModelError(f"{name} takes more than the limit of {request['seconds']} s to parse")
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    try:
        done = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            input=json.dumps(request).encode(),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            check=False,
            timeout=_PATIENCE * request["seconds"],
        )
    except subprocess.TimeoutExpired:
        raise slow from None
    except OSError as error:
        raise ModelError(f"the NNEF parser did not start: {error}") from None
    if sys.platform != "win32" and done.returncode == -signal.SIGXCPU:
        raise slow
    if done.returncode < 0:
        raise ModelError(
            f"{name} crashed the NNEF parser ({signal.strsignal(-done.returncode)}); look for a"
            " fragment that calls itself without end, very deep nesting or a division by zero"
        )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"the NNEF parser failed: {printable(last_line)}")
    answer: dict[str, Any] = json.loads(done.stdout)
    if "error" in answer:
        raise ModelError(_located(name, answer["error"]))
    return answer


def _located(name: str, error: str) -> str:
    if found := _POSITION.match(error):
        source, line, column, problem = found.groups()
        file = {"input": name, "quantization": QUANT}.get(source, source)
        return f"{file}, line {line}, column {column}: {printable(problem)}"
    if "bad_alloc" in error or error == "MemoryError":
        return f"{name} takes more than the limit of {PARSER_BYTES:,} bytes to parse"
    if "codec can't decode" in error:  # the parser's message quotes one byte of a character
        return f"{name} or {QUANT} has a character that is not ASCII outside comments and strings"
    return f"{name}: {printable(error)}"


def _statements(code: str, fragments: frozenset[str]) -> Iterator[tuple[list[str], str | None]]:
    """The parser does not say which call an operation came from, so the graph's body is read."""
    for statement in code.rpartition("{")[2].split(";"):
        left, _, right = statement.partition("=")
        call = _CALL.match(right)
        is_one_call = call and call[1] in fragments and _ends_with_call(right[call.end() :])
        fragment = call[1] if call and is_one_call else None
        yield _NAME.findall(left), fragment


def _ends_with_call(arguments: str) -> bool:
    depth = 1
    for bracket in re.finditer(r"[()]", arguments):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return not arguments[bracket.end() :].strip()
    return False
