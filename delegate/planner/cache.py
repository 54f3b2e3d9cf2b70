"""`cache_dir` keeps a device's answers to planning's queries, each under the hash of its question.

Planning is a function of those answers, so replaying them gives the same plan. Only answers that
cannot go stale unnoticed are kept. A session prepares what was accepted, which shows if the device
has changed its mind. No later call would show that a refusal is stale, so the device must call it
permanent.

With `cache_dir`, a second `Session` makes no support query. A file's name is the SHA-256 of the
operations asked about (with their weights and shapes), all of the device's info with its `version`,
the options that steer placement or compilation, and the version of the cache's format.

- The device fails to prepare what the cache says it accepts: it is asked again, and the files are
  replaced.
- The device refuses an operation: kept only if the `Verdict` is `permanent`, as a profile's rules
  are and a lack of memory is not.
- `plan`, `explain`, `check` and `estimate`: always ask, since they may prepare nothing that would
  show a stale answer.
- A file is damaged, or from another version: the device is asked, and the answer is stored.
- Several processes may share the folder, since files are written aside and renamed.
- The folder cannot be written: planning goes on without storing.
- It passes 64 MiB or 4,096 files: those used least recently are deleted. Any file may be deleted at
  any time.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from delegate.cache_folder import CacheFolder
from delegate.device.client.constants import digest
from delegate.device.protocol import Reason, Verdict
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.models import encode_model
from delegate.errors import ModelError
from delegate.ir.model import AcceleratorModel

_FORMAT_VERSION = 4

_Answer = list[tuple[Sequence[Reason], Sequence[Reason]]]
"""For each operation, the reasons against it and those why it is costly. Estimates are not kept."""


class QueryCache:
    """`context` is all that an answer depends on besides the model. `refresh` reads none."""

    def __init__(self, folder: str, context: object, *, refresh: bool = False) -> None:
        self._folder = CacheFolder(Path(folder))
        self._refresh = refresh
        self._context = _FORMAT_VERSION, context
        self._has_written = False
        self.hits = 0

    def verdicts(
        self, model: AcceleratorModel, ask: Callable[[AcceleratorModel], Sequence[Verdict]]
    ) -> Sequence[Verdict]:
        try:
            key = model_key(model, self._context)
        except ModelError:  # the wire cannot carry it
            return ask(model)
        answer = None if self._refresh else self._folder.read(key, _Answer)
        if answer is not None and len(answer) == len(model.operations):
            self.hits += 1
            return [Verdict(reasons, costly=costly) for reasons, costly in answer]
        self._folder.remove(key)
        verdicts = ask(model)
        if all(verdict.accepted or verdict.permanent for verdict in verdicts):
            self._folder.write(key, [(verdict.reasons, verdict.costly) for verdict in verdicts])
            self._has_written = True
        return verdicts

    def evict(self) -> None:
        if self._has_written:
            self._folder.evict()


def model_key(model: AcceleratorModel, context: object) -> str:
    """`context` is all that an entry depends on besides the model."""
    message = pb.Model()
    encode_model(model, digest, message)
    content = message.SerializeToString(deterministic=True)
    return hashlib.sha256(hashlib.sha256(repr(context).encode()).digest() + content).hexdigest()
