"""Keeps a device's answers to planning's queries on disk, each under the hash of its question.

Planning is a function of those answers, so replaying them gives the same plan. Only answers that
cannot go stale unnoticed are kept. A session prepares what was accepted, which shows if the device
has changed its mind. Nothing would show that of a refusal, so the device must call it permanent.

With `cache_dir`, a second `Session` makes no support query. It still prepares. A file's name is the
SHA-256 of the operations asked about (with their weights and shapes), all of the device's info with
its `version`, the options that steer placement or compilation, and the version of the cache's
format.

- The device fails to prepare what the cache says it accepts: it is asked again, and the files are
  replaced.
- The device refuses an operation: kept only if the `Verdict` is `permanent`, as a profile's rules
  are and a lack of memory is not.
- `plan`, `explain`, `check` and `estimate`: always ask, since they may prepare nothing that would
  show a stale answer.
- A file is damaged, or from another version: the device is asked, and the answer is stored.
- Several processes share the folder: Safe: files are written aside and renamed.
- The folder cannot be written: planning goes on without storing.
- It passes 64 MiB or 4,096 files: those used least recently are deleted. Any file may be deleted at
  any time.
"""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from delegate.device.client.constants import digest
from delegate.device.protocol import Reason, Verdict
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import encode_model
from delegate.errors import ModelError
from delegate.ir.model import AcceleratorModel

MAX_BYTES = 2**26
MAX_ENTRIES = 4096

_FORMAT_VERSION = 3
_ENTRY_NAMES = "[0-9a-f]" * 64 + ".json"

_Answer = list[Sequence[Reason]]
"""The reasons against each operation. Costs are not kept."""


class _Entry(msgspec.Struct):
    checksum: str
    """Of the key and the answer, so that neither damage nor another entry's content passes."""
    answer: msgspec.Raw


class QueryCache:
    """`context` is all that an answer depends on besides the model. `refresh` reads none."""

    def __init__(self, folder: str, context: object, *, refresh: bool = False) -> None:
        self._folder = Path(folder)
        self._refresh = refresh
        self._context = repr((_FORMAT_VERSION, context)).encode()
        self._has_written = False
        self.hits = 0

    def verdicts(
        self, model: AcceleratorModel, ask: Callable[[AcceleratorModel], Sequence[Verdict]]
    ) -> Sequence[Verdict]:
        try:
            path = self._folder / f"{self._key(model)}.json"
        except ModelError:  # the wire cannot carry it
            return ask(model)
        if not self._refresh and len(answer := _read(path)) == len(model.operations):
            self.hits += 1
            return [Verdict(reasons) for reasons in answer]
        with suppress(OSError):
            path.unlink()
        verdicts = ask(model)
        if all(verdict.accepted or verdict.permanent for verdict in verdicts):
            with suppress(OSError, ValueError, TypeError):
                _write(path, [verdict.reasons for verdict in verdicts])
                self._has_written = True
        return verdicts

    def evict(self) -> None:
        """Deletes the entries that were used least recently, until the folder is within limits."""
        if not self._has_written:
            return
        entries = []
        for path in self._folder.glob(_ENTRY_NAMES):
            with suppress(OSError):  # another process may be evicting too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if count > MAX_ENTRIES or total > MAX_BYTES:
                with suppress(OSError):
                    path.unlink()

    def _key(self, model: AcceleratorModel) -> str:
        message = pb.Model()
        encode_model(model, digest, message)
        content = message.SerializeToString(deterministic=True)
        return hashlib.sha256(hashlib.sha256(self._context).digest() + content).hexdigest()


def _read(path: Path) -> _Answer:
    """An empty list, which answers for no operation, if the entry is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
            if entry.checksum == _checksum(path, bytes(entry.answer)):
                with suppress(OSError):  # a folder that cannot be written can still be read
                    path.touch()
                return msgspec.json.decode(entry.answer, type=_Answer)
    return []


def _write(path: Path, answer: _Answer) -> None:
    content = msgspec.json.encode(answer)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(
            msgspec.json.encode(_Entry(_checksum(path, content), msgspec.Raw(content)))
        )
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(path: Path, answer: bytes) -> str:
    return hashlib.sha256(path.stem.encode() + answer).hexdigest()
